#include "ckpt/device/device_memory.h"
#include "cuda/kernels/checkpoint.h"
#include "cuda/kernels/run_offsets.cuh"

namespace shardkeep::cuda {
namespace {

template <typename Unit>
__device__ __forceinline__ void Move(const std::byte* from, std::byte* to) {
  *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
}

__global__ void MoveRunsKernel(const __grid_constant__ RunOffsets runs, Range positions, int unit,
                               const std::byte* from, std::byte* to, bool gathers) {
  for (int64_t at = GridThread() * unit; at < positions.end - positions.begin;
       at += GridThreads() * unit) {
    const int64_t position = positions.begin + at;
    const int64_t offset = runs.Of(position / runs.run_bytes) + position % runs.run_bytes;
    const std::byte* const source = from + (gathers ? offset : at);
    std::byte* const target = to + (gathers ? at : offset);
    switch (unit) {
      case 16:
        Move<uint4>(source, target);
        break;
      case 8:
        Move<uint64_t>(source, target);
        break;
      case 4:
        Move<uint32_t>(source, target);
        break;
      case 2:
        Move<uint16_t>(source, target);
        break;
      default:
        *target = *source;
    }
  }
}

// Launches a gather or a scatter. Each thread moves the largest unit, of up to 16 bytes, that all
// addresses are aligned to.
void MoveRuns(Queue& queue, const ByteLayout& layout, Range positions, const std::byte* from,
              std::byte* to, bool gathers) {
  int64_t bits = 16 | layout.run_bytes | positions.begin | positions.end |
                 reinterpret_cast<intptr_t>(from) | reinterpret_cast<intptr_t>(to);
  for (const ByteLayout::Loop& loop : layout.loops) bits |= loop.stride;
  const auto unit = static_cast<int>(bits & -bits);
  Launch(queue, GridFor(queue, positions.size() / unit, kThreads), "starting a strided copy",
         MoveRunsKernel, RunOffsets(layout), positions, unit, from, to, gathers);
}

}  // namespace

void Gather(Queue& queue, const std::byte* box, const ByteLayout& layout, Range positions,
            std::byte* dense) {
  MoveRuns(queue, layout, positions, box, dense, true);
}

void Scatter(Queue& queue, const std::byte* dense, std::byte* box, const ByteLayout& layout,
             Range positions) {
  MoveRuns(queue, layout, positions, dense, box, false);
}

}  // namespace shardkeep::cuda
