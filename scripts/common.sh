# Sourced by the other scripts: where the checkout is, its Python environment, and NVRTC.
# shellcheck shell=bash disable=SC2034
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
target=${CARGO_TARGET_DIR:-$root/target}

fail() {
    echo "error: $*" >&2
    exit 1
}

command -v cargo >/dev/null || fail "cargo was not found; install Rust from https://rustup.rs"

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

# Sets clients_bin. Other people's clients are large and pin their own versions, so they get their own environment.
use_clients() {
    clients_bin=${CLIENTS_BIN:-$venv/clients/bin}
    [ -n "${CLIENTS_BIN:-}" ] || venv=$venv/clients pip_install "$@"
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
