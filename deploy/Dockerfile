# From the repository's top: docker build -f deploy/Dockerfile -t draftloop .
# For NVIDIA GPUs, add: --build-arg TORCH_INDEX=
FROM python:3.12-slim

# The compiler builds the CPU kernels, and Triton needs it at run time. KubeRay's probes use wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev redis-server wget \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0

COPY . /src
RUN pip install --no-cache-dir "/src[cluster]" && rm -rf /src

# The file in HOME keeps `ray start` from asking cloud metadata addresses where it is.
RUN useradd --create-home --uid 1000 draftloop \
    && echo '{}' > /home/draftloop/ray_bootstrap_config.yaml \
    && install -d -o draftloop /data
ENV HF_HOME=/data/models \
    XDG_DATA_HOME=/data \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI=""
USER 1000
WORKDIR /home/draftloop
EXPOSE 8000
CMD ["draftloop", "serve", "host=0.0.0.0"]
