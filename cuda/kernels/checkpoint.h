// The launchers of the kernels that saves and loads use.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ckpt/device/device_memory.h"
#include "cuda/runtime/queue.h"

namespace shardkeep::cuda {

// gather.cu. Between the bytes at `positions` of a box, and `dense`, which has them without gaps
// and is aligned to 16 bytes.
void Gather(Queue& queue, const std::byte* box, const ByteLayout& layout, Range positions,
            std::byte* dense);
void Scatter(Queue& queue, const std::byte* dense, std::byte* box, const ByteLayout& layout,
             Range positions);

// crc.cu
struct CrcTables;
int64_t CrcTablesBytes();
void FillCrcTables(Queue& queue, CrcTables* tables);
// Adds to `term` what the bytes at `positions` of a box contribute, which `dense` has without gaps.
void AddDigestTerm(Queue& queue, const CrcTables* tables, const DeviceDigest& box, Range positions,
                   const std::byte* dense, uint64_t* term);

}  // namespace shardkeep::cuda
