// Lets a kernel find the contiguous runs of bytes in a strided box.
#pragma once

#include <cstdint>

#include "ckpt/device/device_memory.h"
#include "ckpt/model/limits.h"
#include "cuda/kernels/grid.cuh"

namespace shardkeep::cuda {

// A ByteLayout as a kernel's argument, whose method Of returns the offset of a run. Declare the
// argument __grid_constant__, or each thread copies it.
struct RunOffsets {
  explicit RunOffsets(const ByteLayout& layout) : run_bytes(layout.run_bytes) {
    for (const ByteLayout::Loop& loop : layout.loops) loops[depth++] = loop;
  }

  __device__ __forceinline__ int64_t Of(int64_t run) const {
    int64_t offset = 0;
    for (int i = 0; i < depth; ++i) {
      offset += run % loops[i].count * loops[i].stride;
      run /= loops[i].count;
    }
    return offset;
  }

  int64_t run_bytes;
  int depth = 0;
  ByteLayout::Loop loops[kMaxDimensions];
};

}  // namespace shardkeep::cuda
