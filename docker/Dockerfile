# From the repository's root: docker build -f docker/Dockerfile -t octavo .
ARG RUST_IMAGE=docker.io/library/rust:1.95-bookworm
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
# The driver's major CUDA version: 13, or 12 for 12.8 and later.
ARG CUDA=13
# `slim` has NVRTC alone, without cuBLASLt, NCCL and the RDMA libraries.
ARG FLAVOUR=full
# `yes` adds NIXL, for --kv-transfer-config.
ARG NIXL=no

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

# `--build-context binary=FOLDER` takes a binary that is already built.
FROM scratch AS binary
COPY --from=build /src/target/release/octavo /

FROM ${BASE_IMAGE} AS libraries
ARG CUDA
ARG FLAVOUR
RUN case "${CUDA} ${FLAVOUR}" in \
    "13 full") echo 'nvidia-cuda-nvrtc==13.0.* nvidia-cublas==13.1.* nvidia-nccl-cu13==2.28.*' ;; \
    "13 slim") echo 'nvidia-cuda-nvrtc==13.0.*' ;; \
    "12 full") echo 'nvidia-cuda-nvrtc-cu12==12.9.* nvidia-cublas-cu12==12.9.* nvidia-nccl-cu12==2.28.*' ;; \
    "12 slim") echo 'nvidia-cuda-nvrtc-cu12==12.9.*' ;; \
    *) echo 'error: CUDA must be 13 or 12, and FLAVOUR full or slim' >&2 && exit 1 ;; \
    esac >/wheels
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-pip \
    && pip install --no-cache-dir --no-deps --target /wheel $(cat /wheels) \
    && mkdir /cuda \
    && find /wheel -type f \( -iname 'license*' -o -name 'libnvrtc.so.*' -o -name 'libnvrtc-builtins.so.*' \
        -o -name 'libcublasLt.so.*' -o -name libnccl.so.2 \) -exec mv --backup=numbered {} /cuda \;
ARG NIXL
# Its libraries and their licences, without its Python modules or its three proprietary InfiniBand modules.
RUN mkdir /nixl && case "${NIXL}" in \
    yes) pip install --no-cache-dir --no-deps --target /package "nixl-cu${CUDA}==1.5.2" \
        && mv /package/.nixl_*.libs /package/nixl_*.libs /package/nixl_*.dist-info /nixl \
        && rm -f /nixl/nixl_*.libs/ucx/libuct_ib_mlx5_* ;; \
    no) ;; \
    *) echo 'error: NIXL must be yes or no' >&2 && exit 1 ;; \
    esac

FROM ${BASE_IMAGE}
ARG FLAVOUR
ARG NIXL
# NCCL opens the first three for InfiniBand and RoCE, and NIXL links OpenSSL.
RUN packages="$([ "${FLAVOUR}" = slim ] || echo libibverbs1 ibverbs-providers librdmacm1; [ "${NIXL}" = no ] || echo libssl3)"; \
    [ -z "$packages" ] || { apt-get update && apt-get install -y --no-install-recommends $packages \
    && apt-get clean && rm -r /var/lib/apt/lists/*; }
COPY --from=libraries /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=libraries /cuda /opt/cuda
COPY --from=libraries /nixl /opt/nixl
COPY --from=binary /octavo /usr/local/bin/
COPY docker/entrypoint /usr/local/bin/octavo-entrypoint
COPY LICENSE /usr/share/doc/octavo/
# Any user id may write to the caches, and reach one that is mounted where vLLM's image has it.
RUN install -d -m 1777 /cache/huggingface /cache/octavo && install -d -m 711 /root /root/.cache \
    && chmod 755 /usr/local/bin/octavo-entrypoint && ln -s octavo-entrypoint /usr/local/bin/vllm
ENV OCTAVO_HOST=0.0.0.0 \
    OCTAVO_CUDA_LIBS=/opt/cuda \
    OCTAVO_NIXL_LIBS=/opt/nixl \
    OCTAVO_CACHE_DIR=/cache/octavo \
    HF_HOME=/cache/huggingface \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME ["/cache/huggingface", "/cache/octavo"]
USER 1000:1000
EXPOSE 8000
# A first download of a large model can take hours.
HEALTHCHECK --interval=10s --timeout=5s --start-period=6h CMD ["octavo", "health"]
ENTRYPOINT ["octavo-entrypoint"]
CMD ["serve"]
