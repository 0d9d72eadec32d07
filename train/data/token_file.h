#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ckpt/io/file_system.h"

namespace shardkeep::train {

struct IdType {
  int size_bytes = 4;  // 1, 2, 4 or 8.
  bool is_signed = true;
  bool is_big_endian = false;
};

// Token ids that lie one after another in a file, which is what every format comes down to.
struct TokenFile {
  std::unique_ptr<ReadableFile> file;
  IdType type;
  int64_t offset_bytes = 0;
  int64_t count = 0;
  int64_t row_length = 0;  // 0 unless the ids form a matrix.
  uint64_t checksum = 0;   // Of all ids, where the format has one.

  // Throws Error (kInvalidArgument) for an id outside the vocabulary. Safe from any thread.
  std::vector<int32_t> Read(Range tokens, int64_t vocab_size) const;
};

}  // namespace shardkeep::train
