# docker build -t corelm .
# docker run -p 127.0.0.1:8000:8000 -v corelm-cache:/cache corelm Qwen/Qwen3-0.6B --enforce-eager

FROM debian:bookworm-slim AS base
# torch.compile needs the compiler and Python's headers at run time too.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ python3 libpython3-dev \
    && rm -rf /var/lib/apt/lists/* /usr/bin/*lto-dump*

FROM base AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends make python3-venv \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY Makefile .
RUN make torch VENV=/opt/corelm
COPY . .
RUN /opt/corelm/bin/pip install . && /opt/corelm/bin/pip uninstall --yes pip
# torch's wheel brings its own test programs and symbol tables: over 200 MiB.
WORKDIR /opt/corelm/lib/python3.11/site-packages/torch
RUN rm -r test && find bin -type f ! -name torch_shm_manager -delete && strip lib/libtorch_*.so

FROM base
COPY --from=build /opt/corelm /opt/corelm
# All that is written goes here. It is open to every user id, so that the container can run as any.
RUN install -d -m 1777 /cache
ENV PATH=/opt/corelm/bin:$PATH \
    HOME=/cache \
    TMPDIR=/cache \
    HF_HOME=/cache/huggingface \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    USER=corelm
USER 10001:10001
VOLUME /cache
EXPOSE 8000
# With another port, a socket or TLS, give a check of your own.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD ["python3", "-Ic", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["serve", "--host", "0.0.0.0"]
