// Allocates memory straight from the kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ckpt/base/bytes.h"

namespace shardkeep {

inline constexpr int64_t kHugePageBytes = 2 * kMiB;

// Returns `size_bytes` of zeros, which become resident as they are touched. From kHugePageBytes on
// it asks for huge pages, so that an I/O request reaches the disk whole, and not as hundreds of 4
// KiB segments. Throws std::bad_alloc.
std::byte* MapPages(int64_t size_bytes);
void UnmapPages(void* data, int64_t size_bytes);

}  // namespace shardkeep
