# shellcheck shell=bash
# This file installs NVIDIA's CUDA toolkit from PyPI, and arranges its files as CMake expects them.

# Installs the toolkit into $CUDA, unless the host has one.
ensure_cuda_toolkit() {
  if have nvcc || [[ -d $CUDA || -x ${CUDAToolkit_ROOT:-/usr/local/cuda}/bin/nvcc ]]; then return; fi
  local staging=$CUDA.partial library
  ensure_requirements requirements-wheel.txt  # This creates the environment that has pip.
  say "Installing tests/requirements-cuda.txt into $CUDA"
  rm -rf -- "$staging" "$CUDA"
  "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --target "$staging" \
    --requirement "$ROOT/tests/requirements-cuda.txt" ||
    die "pip could not install tests/requirements-cuda.txt. Check the network and the free disk space."
  mv "$staging"/nvidia/nccl/include/* "$staging/nvidia/cu13/include"
  mv "$staging"/nvidia/nccl/lib/* "$staging/nvidia/cu13/lib"
  ln -s lib "$staging/nvidia/cu13/lib64"
  for library in "$staging"/nvidia/cu13/lib/*.so.*; do
    ln -sf "${library##*/}" "${library%.so.*}.so"
  done
  mv "$staging/nvidia/cu13" "$CUDA"
  rm -rf -- "$staging"
}
