# Sourced by the other scripts: where the checkout is, its Python environment, NVRTC and NIXL.
# shellcheck shell=bash disable=SC2034
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
target=${CARGO_TARGET_DIR:-$root/target}

fail() {
    echo "error: $*" >&2
    exit 1
}

use_cargo() {
    command -v cargo >/dev/null || fail "cargo was not found; install Rust from https://rustup.rs"
}

# Runs `pip install` in the checkout's own environment, which it makes if need be.
pip_install() {
    if [ ! -x "$venv/bin/pip" ]; then
        python3 -m venv "$venv" || fail "cannot create $venv; install Python 3.10 or later, with its venv module"
    fi
    "$venv/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# Prints the major CUDA version of the installed driver, or nothing.
driver_cuda_version() {
    python3 -c '
import ctypes
version = ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
print(version.value // 1000 or "")' 2>/dev/null || true
}

# Installs the NVRTC that suits a driver's major CUDA version, and tells octavo where it is.
use_nvrtc() {
    local wheel='nvidia-cuda-nvrtc==13.0.*' folder=cu13 packages
    if [ "$1" = 12 ]; then
        wheel='nvidia-cuda-nvrtc-cu12==12.9.*' folder=cuda_nvrtc
    fi
    pip_install "$wheel"
    packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    export OCTAVO_CUDA_LIBS=${OCTAVO_CUDA_LIBS:+$OCTAVO_CUDA_LIBS:}$packages/nvidia/$folder/lib
}

# Installs NIXL unless OCTAVO_NIXL_LIBS names it. It declares PyTorch as a dependency, which its C library does not need.
use_nixl() {
    [ -z "${OCTAVO_NIXL_LIBS:-}" ] || return 0
    local package=nixl_cu13 version=1.5.2
    [ "$(driver_cuda_version)" != 12 ] || package=nixl_cu12
    export OCTAVO_NIXL_LIBS=$venv/nixl
    if [ ! -d "$OCTAVO_NIXL_LIBS/$package-$version.dist-info" ]; then
        rm -rf "$OCTAVO_NIXL_LIBS"
        pip_install --no-deps --no-compile --target "$OCTAVO_NIXL_LIBS" $package==$version
    fi
}

# Sets clients_bin. Other people's clients are large and pin their own versions, so they get their own environment.
use_clients() {
    clients_bin=${CLIENTS_BIN:-$venv/clients/bin}
    [ -n "${CLIENTS_BIN:-}" ] || venv=$venv/clients pip_install "$@"
}

use_router() {
    use_clients --no-compile vllm-router==0.1.17
}

free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

answers() {
    curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null "$1"
}

# Sets model, model_root and context_tokens from a live server's /v1/models.
read_served_model() {
    local card
    card=$(python3 -c '
import json, os, sys, urllib.request
headers = {"Authorization": "Bearer " + os.environ.get("OPENAI_API_KEY", "none")}
try:
    request = urllib.request.Request(sys.argv[1] + "/v1/models", None, headers)
    card = json.load(urllib.request.urlopen(request))["data"][0]
except (OSError, ValueError) as error:
    sys.exit(str(error))
print(card["id"], card["root"], card["max_model_len"], sep="\t")' "$1") || fail "no server is ready at $1"
    IFS=$'\t' read -r model model_root context_tokens <<<"$card"
}
