# An image for cluster jobs. From the project's root:
#   docker build -f docker/Dockerfile --target cpu -t metaopt .
#   docker build -f docker/Dockerfile --target cuda -t metaopt:cuda .
# docs/image.md has the build's options.

# Any Debian or Ubuntu whose Python is 3.11 or later. DeepSpeed needs nvcc on GPUs, hence "devel".
ARG BASE=debian:bookworm-slim
ARG CUDA_BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04

# --build-context wheels=FOLDER puts a folder of wheels in this stage's place.
FROM scratch AS wheels
COPY constraints.txt /


FROM ${CUDA_BASE} AS cuda
ARG TORCH_INDEX=
COPY docker/install.sh constraints.txt /tmp/build/
RUN --mount=type=bind,from=wheels,target=/run/wheels \
    --mount=type=secret,id=pip.conf --mount=type=secret,id=ca.pem \
    sh /tmp/build/install.sh base
COPY . /opt/metaopt
RUN --mount=type=bind,from=wheels,target=/run/wheels \
    --mount=type=secret,id=pip.conf --mount=type=secret,id=ca.pem \
    sh /tmp/build/install.sh metaopt
ENV PATH=/opt/venv/bin:$PATH
USER 1001:1001
WORKDIR /home/trainer
ENTRYPOINT ["tini", "--"]
CMD ["metaopt", "launch", "examples/digits.py"]


FROM ${BASE} AS cpu
ARG TORCH_INDEX=
COPY docker/install.sh constraints.txt /tmp/build/
RUN --mount=type=bind,from=wheels,target=/run/wheels \
    --mount=type=secret,id=pip.conf --mount=type=secret,id=ca.pem \
    sh /tmp/build/install.sh base
COPY . /opt/metaopt
RUN --mount=type=bind,from=wheels,target=/run/wheels \
    --mount=type=secret,id=pip.conf --mount=type=secret,id=ca.pem \
    sh /tmp/build/install.sh metaopt
ENV PATH=/opt/venv/bin:$PATH DS_ACCELERATOR=cpu
USER 1001:1001
WORKDIR /home/trainer
ENTRYPOINT ["tini", "--"]
CMD ["metaopt", "launch", "--procs-per-node", "2", "examples/digits.py"]
