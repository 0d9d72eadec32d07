// Emulates PTX's ldmatrix.x4 and mma.m16n8k16 for BF16. Which lane has which element is taken from
// the tables that NVIDIA's CuTe has for these instructions, and so shares nothing with the kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace shardkeep::emulator {

uint4 LoadFourMatrices(const uint16_t* row, bool is_transposed);
void MultiplyAndAdd(uint4 a, uint32_t b0, uint32_t b1, float* sum);

}  // namespace shardkeep::emulator
