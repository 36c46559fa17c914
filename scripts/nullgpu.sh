#!/usr/bin/env bash
# bash scripts/nullgpu.sh install       puts the CUDA build of torch, with its Triton, into $NULLGPU_CACHE
# bash scripts/nullgpu.sh COMMAND...    runs a command on a GPU that computes nothing (CONTRIBUTING.md)
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$ROOT/scripts/checkout.sh"
source=$ROOT/tests/nullgpu
cache=${NULLGPU_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/quintet-nullgpu}
packages=$cache/packages
lib=$cache/lib

if [[ $# -eq 0 ]]; then
    sed -n '2,3s/^# //p' "${BASH_SOURCE[0]}" >&2
    exit 2
fi
if [[ $1 == install && ! -d $packages ]]; then
    rm -rf "$packages.new"
    # Three equals signs, because two would also accept 2.13.0+cpu.
    "$PYTHON" -m pip install --quiet --no-compile --target "$packages.new" "torch===${NULLGPU_TORCH:-2.13.0}"
    mv "$packages.new" "$packages"
fi
if [[ ! -d $packages ]]; then
    echo "error: $cache has no CUDA build of torch. Run: bash scripts/nullgpu.sh install" >&2
    exit 2
fi
if ! cmp -s "$source/device.cpp" "$lib/device.cpp"; then
    mkdir -p "$lib"
    # The runtime's own headers go first: Triton's may be of another CUDA, whose structs differ.
    "${CXX:-g++}" -O1 -std=c++17 -shared -fPIC "$source/device.cpp" \
        -I"$packages"/{nvidia/cu13,nvidia/cuda_runtime,triton/backends/nvidia}/include \
        -o "$lib/new.$$" -Wl,-soname,libcuda.so.1 -ldl -lpthread
    mv "$lib/new.$$" "$lib/libcuda.so.1"
    for name in libcuda.so libnvidia-ml.so.1; do ln -sf libcuda.so.1 "$lib/$name"; done
    cp "$source/device.cpp" "$lib/device.cpp"
fi
if [[ $1 == install ]]; then exit 0; fi

# `python` in the command is the one that the packages were installed for.
if [[ $PYTHON == */* ]]; then PATH=$(dirname "$PYTHON"):$PATH; fi
export LD_PRELOAD=$lib/libcuda.so.1 LD_LIBRARY_PATH=$lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} TRITON_LIBCUDA_PATH=$lib
export PYTHONPATH=$source/site:$packages:$PYTHONPATH PYTHONPYCACHEPREFIX=$cache/bytecode
# Its own caches, so that no real GPU is ever handed a kernel choice that was made here.
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache}/triton CUDA_CACHE_DISABLE=1
export TORCHINDUCTOR_CACHE_DIR=$cache/inductor PYTORCH_KERNEL_CACHE_PATH=$lib
unset TRITON_INTERPRET CUDA_VISIBLE_DEVICES PYTHONDONTWRITEBYTECODE
exec "$@"
