# Debian 12's HAProxy 2.6, which the tests run too.
FROM debian:bookworm-slim
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends haproxy lua-cjson \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /etc/haproxy
COPY haproxy.cfg affinity.lua ./
RUN chmod a+r haproxy.cfg affinity.lua
USER 10001:10001
EXPOSE 8000
# This signal lets open requests finish.
STOPSIGNAL SIGUSR1
ENTRYPOINT ["haproxy", "-db", "-f", "haproxy.cfg"]
