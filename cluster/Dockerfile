# One image for the head, readers and trainers. From the top of the checkout:
#   docker build -f cluster/Dockerfile -t raydata-feed:0.2.0 .
# --build-arg EXTRAS=images,torch adds PyTorch with its CUDA libraries; the driver comes from the host.
FROM python:3.11-bookworm AS build
WORKDIR /source
COPY pyproject.toml setup.py README.md ./
COPY raydata_feed raydata_feed
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.11-slim-bookworm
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
WORKDIR /home/ray
COPY examples examples
