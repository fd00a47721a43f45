# One image for the head, readers and trainers. From the top of the checkout:
#   docker build -f cluster/Dockerfile -t raydata-feed:0.3.0 .
# --build-arg EXTRAS=images,torch adds PyTorch with its CUDA libraries; the driver comes from the host.
# Ray refuses a node whose Python differs from the head's, even in the last number.
ARG PYTHON_VERSION=3.11.13
FROM python:${PYTHON_VERSION}-bookworm AS build
WORKDIR /source
COPY pyproject.toml setup.py README.md ./
COPY raydata_feed raydata_feed
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:${PYTHON_VERSION}-slim-bookworm
ARG RAY_VERSION=2.61.0
ARG EXTRAS=images
# KubeRay's probes call wget. The cluster launcher copies files with rsync, and the head reaches workers with ssh.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /wheels /wheels
# boto3 is for the launcher's autoscaler on AWS.
RUN set -- /wheels/*.whl && pip install --no-cache-dir "ray[default,train]==${RAY_VERSION}" boto3 "$1[${EXTRAS}]"
RUN useradd --create-home --uid 1000 ray
USER 1000
# The launcher mounts the token under the HOME that the image declares, or else under /root.
ENV HOME=/home/ray
WORKDIR /home/ray
# Docker would make the token's folder as root.
RUN mkdir -m 700 .ray
COPY examples examples
