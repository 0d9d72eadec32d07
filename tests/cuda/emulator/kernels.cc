// This file compiles the kernels' own source for the host.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "cuda/kernels/adam.cu"
#include "cuda/kernels/attention.cu"
#include "cuda/kernels/crc.cu"
#include "cuda/kernels/elementwise.cu"
#include "cuda/kernels/embedding.cu"
#include "cuda/kernels/gather.cu"
#include "cuda/kernels/loss.cu"
#include "cuda/kernels/normalize.cu"
// NOLINTEND(bugprone-suspicious-include)
