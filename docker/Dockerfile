# From the repository's root: docker build -f docker/Dockerfile -t octavo .
ARG RUST_IMAGE=docker.io/library/rust:1.95-bookworm
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

# `--build-context binary=FOLDER` takes a binary that is already built.
FROM scratch AS binary
COPY --from=build /src/target/release/octavo /

FROM ${BASE_IMAGE} AS libraries
# For a CUDA 12 driver: nvidia-cuda-nvrtc-cu12==12.9.*
ARG NVRTC_WHEEL=nvidia-cuda-nvrtc==13.0.*
# For several nodes, or GPUs with no peer access: nvidia-nccl-cu13, or nvidia-nccl-cu12
ARG NCCL_WHEEL=
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-pip
RUN pip install --no-cache-dir --target /wheel "${NVRTC_WHEEL}" ${NCCL_WHEEL} \
    && mkdir /cuda \
    && cp /wheel/nvidia/*/lib/libnvrtc.so.* /wheel/nvidia/*/lib/libnvrtc-builtins.so.* /cuda \
    && find /wheel -type f \( -iname 'license*' -o -name libnccl.so.2 \) -exec cp --backup=numbered {} /cuda \;

FROM ${BASE_IMAGE}
COPY --from=libraries /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=libraries /cuda /opt/cuda
COPY --from=binary /octavo /usr/local/bin/
COPY LICENSE /usr/share/doc/octavo/
# Writable by any user id.
RUN install -d -m 1777 /cache/huggingface /cache/octavo
ENV OCTAVO_HOST=0.0.0.0 \
    OCTAVO_CUDA_LIBS=/opt/cuda \
    OCTAVO_CACHE_DIR=/cache/octavo \
    HF_HOME=/cache/huggingface \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME ["/cache/huggingface", "/cache/octavo"]
USER 1000:1000
EXPOSE 8000
# A first download of a large model can take hours.
HEALTHCHECK --interval=10s --timeout=5s --start-period=6h CMD ["bash", "-c", \
    "exec 3<>/dev/tcp/127.0.0.1/8000 && printf 'GET /health HTTP/1.0\\r\\n\\r\\n' >&3 && grep -q '^HTTP/1.. 200' <&3"]
ENTRYPOINT ["octavo"]
CMD ["serve"]
