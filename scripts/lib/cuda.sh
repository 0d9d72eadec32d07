# shellcheck shell=bash
# NVIDIA's own packages of the CUDA toolkit, from PyPI, laid out as CMake expects a toolkit.

ensure_cuda_toolkit() {
  if have nvcc || [[ -d $CUDA || -x ${CUDAToolkit_ROOT:-/usr/local/cuda}/bin/nvcc ]]; then return; fi
  local stage=$CUDA.partial library
  ensure_requirements requirements-wheel.txt  # For pip.
  say "Installing tests/requirements-cuda.txt into $CUDA"
  rm -rf -- "$stage" "$CUDA"
  "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --target "$stage" \
    --requirement "$ROOT/tests/requirements-cuda.txt" ||
    die "pip could not install tests/requirements-cuda.txt. Check the network and the free disk space."
  mv "$stage"/nvidia/nccl/include/* "$stage/nvidia/cu13/include"
  mv "$stage"/nvidia/nccl/lib/* "$stage/nvidia/cu13/lib"
  ln -s lib "$stage/nvidia/cu13/lib64"
  for library in "$stage"/nvidia/cu13/lib/*.so.*; do
    ln -sf "${library##*/}" "${library%.so.*}.so"
  done
  mv "$stage/nvidia/cu13" "$CUDA"
  rm -rf -- "$stage"
}
