# A worker, and the page. PyTorch's wheels bring CUDA; the host supplies the driver.
# Build from the repository's root: docker build -f docker/Dockerfile -t hpo-batch .
FROM python:3.12-slim

ENV PYTHONUNBUFFERED=1 \
    PIP_NO_CACHE_DIR=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HPO_BATCH_LOCK_DIR=/var/lib/hpo-batch/locks \
    XDG_CACHE_HOME=/var/lib/hpo-batch/cache

# A layer of its own, so that a change to the source does not fetch it again.
RUN pip install "torch>=2.11"

COPY pyproject.toml README.md LICENSE /src/
COPY hpo_batch /src/hpo_batch
RUN pip install "/src[postgres,mysql,web,studies]" \
    && useradd --create-home --uid 10001 worker \
    && install -d -o worker -g worker /var/lib/hpo-batch/locks /var/lib/hpo-batch/cache

USER 10001
WORKDIR /home/worker
COPY --chown=worker:worker studies studies

CMD ["python", "-m", "studies.cluster", "--join"]
