// The functions that launch the kernels which saves and loads use. Each queues its work on `queue`,
// and returns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ckpt/device/device_memory.h"
#include "cuda/runtime/queue.h"

namespace shardkeep::cuda {

// These copy the bytes at `positions` of the strided `box` to or from `dense`, which has them
// without gaps and is aligned to 16 bytes. They are defined in gather.cu.
void Gather(Queue& queue, const std::byte* box, const ByteLayout& layout, Range positions,
            std::byte* dense);
void Scatter(Queue& queue, const std::byte* dense, std::byte* box, const ByteLayout& layout,
             Range positions);

// The look-up tables for checksums, which take CrcTablesBytes() of device memory and are filled
// once. They are defined in crc.cu.
struct CrcTables;
int64_t CrcTablesBytes();
void FillCrcTables(Queue& queue, CrcTables* tables);
// Adds to `term` what the bytes at `positions` of `box` contribute to their tensor's checksum.
// `dense` has those bytes without gaps.
void AddDigestTerm(Queue& queue, const CrcTables* tables, const DeviceDigest& box, Range positions,
                   const std::byte* dense, uint64_t* term);

}  // namespace shardkeep::cuda
