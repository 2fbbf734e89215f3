# A worker, and the dashboard. PyTorch's wheels bring CUDA; the host supplies the driver.
# Build from the repository's root: docker build -f docker/Dockerfile -t hpo-batch .
FROM python:3.12-slim

ENV PYTHONUNBUFFERED=1 \
    PIP_NO_CACHE_DIR=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HPO_BATCH_LOCK_DIR=/var/lib/hpo-batch/locks \
    XDG_CACHE_HOME=/var/lib/hpo-batch/cache

# Triton compiles a launcher for each kernel.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# 12 runs from the V100 to Blackwell. The P100 needs 12.6, which lacks Blackwell. 13 needs driver 580, and a T4 or later.
ARG TORCH_CUDA=12
# A layer of its own, so that a change to the source does not fetch it again.
RUN case "$TORCH_CUDA" in \
        12 | 12.8 | cu128) pip install "torch>=2.8,<2.11" ;; \
        12.6 | cu126) pip install "torch>=2.8" --index-url https://download.pytorch.org/whl/cu126 ;; \
        13 | 13.0 | cu130) pip install "torch>=2.11" ;; \
        *) echo "TORCH_CUDA must be 12, 12.6 or 13, not $TORCH_CUDA" >&2; exit 1 ;; \
    esac

COPY pyproject.toml README.md LICENSE /src/
COPY hpo_batch /src/hpo_batch
# The folder stays empty: Docker copies its contents into a new volume, and two such copies collide.
RUN pip install "/src[postgres,mysql,web,studies]" \
    && useradd --create-home --uid 10001 worker \
    && install -d -o worker -g worker /var/lib/hpo-batch

USER 10001
WORKDIR /home/worker
COPY --chown=worker:worker studies studies

CMD ["hpo-batch", "run", "studies.digits:objective", "--study", "digits", "--trials", "40"]
