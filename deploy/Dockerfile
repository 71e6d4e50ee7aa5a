# One image for the head, the workers and the MLflow server. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t copt:cpu .
#   docker build -f deploy/Dockerfile -t copt:cuda --build-arg DEVICE=cuda .
FROM python:3.11-slim-bookworm

# g++ is for torch.compile, OSMesa for videos, and wget for KubeRay's probes.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libosmesa6 wget \
    && rm -rf /var/lib/apt/lists/*

ARG DEVICE=cpu
WORKDIR /src
COPY constraints.txt .
# The default build of torch brings its own CUDA libraries, so both images share one base.
# hadolint ignore=DL3013
RUN case "$DEVICE" in \
      cpu) pip install --no-cache-dir -c constraints.txt --extra-index-url https://download.pytorch.org/whl/cpu torch ;; \
      cuda) pip install --no-cache-dir -c constraints.txt torch ;; \
      *) echo "DEVICE must be cpu or cuda" >&2; exit 1 ;; \
    esac
COPY . .
RUN pip install --no-cache-dir -c constraints.txt ".[postgres]" \
    && useradd --create-home --uid 1000 copt \
    && install -d -o copt /data \
    && echo "{}" > /home/copt/ray_bootstrap_config.yaml

# With the file above, these keep a `ray start` that is not ours (KubeRay's) from reporting or querying cloud metadata.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL="" MLFLOW_DISABLE_TELEMETRY=true \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /data
CMD ["copt", "--help"]
