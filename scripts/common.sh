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
