# The daemon, tensorctl and the Python package. From the root of a checkout:
#   make deps wheel-portable
#   docker build -t tensord:0.2.0 -f containers/Dockerfile build/dist
# No container engine has built this: docs/containers.md says what is tested.
FROM python:3.12-slim-bookworm

# The wheel carries everything except libibverbs, the adapters' drivers and hwloc, which only RDMA needs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libhwloc15 \
    && rm -rf /var/lib/apt/lists/*

COPY tensord-*-manylinux_*.whl /wheels/
RUN pip install --no-cache-dir --find-links /wheels tensord==0.2.0

ENTRYPOINT ["tensord"]
