# Two replicas behind HAProxy: docker compose --file deploy/compose.yaml up --build
name: corelm

x-locked: &locked
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s  # above --shutdown-timeout

services:
  replica:
    <<: *locked
    build: ..
    command: ["${MODEL:-Qwen/Qwen3-0.6B}", --enforce-eager, --max-model-len, "4096"]
    # With no value here, a variable that is not set stays unset. An empty key would stop the start.
    environment: [HF_TOKEN, VLLM_API_KEY]
    volumes: ["cache:/cache"]
    cpus: 2
    mem_limit: 4g
    deploy: {replicas: 2}
  router:
    <<: *locked
    build: router
    environment: {REPLICAS: "replica:8000"}
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      replica: {condition: service_healthy}

volumes:
  cache:
