# Headless: DNS lists the replicas that are ready, and the router reads that list.
apiVersion: v1
kind: Service
metadata: {name: corelm-replicas}
spec:
  clusterIP: None
  selector: {app: corelm}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: corelm}
spec:
  selector:
    matchLabels: {app: corelm}
  template:
    metadata:
      labels: {app: corelm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 65  # above preStop plus --shutdown-timeout
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: corelm
          image: corelm
          # Past 16 sequences, requests queue, which the autoscaler sees.
          args: [Qwen/Qwen3-0.6B, --enforce-eager, --max-model-len, "4096", --max-num-seqs, "16"]
          envFrom: [{secretRef: {name: corelm, optional: true}}]  # HF_TOKEN, VLLM_API_KEY
          ports: [{name: http, containerPort: 8000}]
          # Threads and the KV cache follow these.
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          # It serves on until DNS has dropped it: the router cannot retry a body over 1 MiB.
          lifecycle: {preStop: {exec: {command: [sleep, "35"]}}}
          # The port opens once the model has been downloaded and loaded.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 450}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: corelm-cache}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: corelm-cache}
spec:
  accessModes: [ReadWriteMany]  # the replicas share one download
  resources:
    requests: {storage: 10Gi}
---
# Needs an adapter, such as prometheus-adapter, that serves the metric for each pod.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: corelm}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: corelm}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_waiting"}
        target: {type: AverageValue, averageValue: "4"}
