// Reads data that is compressed with deflate as if it were a plain file.
#pragma once

#include <memory>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// The largest factor by which deflate can shrink any data.
inline constexpr int64_t kMaxDeflateRatio = 1032;

// Returns a file of `size_bytes` whose contents are the raw deflate stream at `bytes` of `file`,
// decompressed. Its reads are quick if they go roughly in order, and throw Error (kCorrupt) if the
// stream is damaged.
std::unique_ptr<ReadableFile> OpenInflated(std::shared_ptr<const ReadableFile> file, Range bytes,
                                           int64_t size_bytes);

}  // namespace shardkeep
