#pragma once

#include <memory>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// The most that deflate can shrink anything.
inline constexpr int64_t kMaxDeflateRatio = 1032;

// The `size_bytes` that the raw deflate stream at `bytes` of `file` stands for, as a file. Reads
// are quick if they go roughly in order, and throw Error (kCorrupt) if the stream is damaged.
std::unique_ptr<ReadableFile> OpenInflated(std::shared_ptr<const ReadableFile> file, Range bytes,
                                           int64_t size_bytes);

}  // namespace shardkeep
