// Copies memory with non-temporal stores.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardkeep {

inline constexpr int64_t kCacheLineBytes = 64;

// Copies as memcpy does, but on x86 with AVX bypasses the processor's cache, so that the target is
// not read before it is written. The C library does that only for single copies larger than the
// cache, which few tensors are. Other threads see the bytes only after FinishStreamingCopies.
void StreamingCopy(const std::byte* from, std::byte* to, int64_t size);
void FinishStreamingCopies();

}  // namespace shardkeep
