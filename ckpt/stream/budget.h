#pragma once

#include <cstdint>

#include "ckpt/model/source.h"

namespace shardkeep {

// How much memory the buffers of a streaming pass may take.
struct StreamBudget {
  int threads = 1;
  int64_t tile_bytes = 4 * kMiB;     // A power of two.
  int64_t write_bytes = 512 * kMiB;  // For all segments that are being filled or written.
  // So many aliases or tensors_per_read may be streamed side by side, each being a front of its
  // own. The segments that they leave half filled count as one more.
  int64_t tensors_per_read = 1;

  // The largest segment size at which `write_bytes` is enough, when the output is being filled at
  // `fronts` places at once; 0 if that would be too small for a disk.
  int64_t SegmentBytes(int64_t fronts) const;

  // Sets `tensors_per_read`, as far as `write_bytes` has room for their fronts.
  void AllowSharedReads(const Source& source);

  ReadOptions read_options() const { return {.threads = threads, .buffer_bytes = tile_bytes}; }
};

// What this process holds now.
int64_t ResidentBytes();

// What is left under a bound on this process's memory beside the smallest buffers that would do. It
// may be negative.
int64_t SpareBytes(const Source& source, int64_t max_memory_bytes);

// Fits the buffers under a bound on this process's peak resident memory, given what it holds now,
// what reading `source` will keep, and `reserved_bytes` that the caller will need. Uses fewer
// threads if it must. Throws Error (kInvalidArgument), with a bound that would do, if it cannot.
StreamBudget FitBudget(const Source& source, int64_t max_memory_bytes, int threads,
                       int64_t reserved_bytes);

}  // namespace shardkeep
