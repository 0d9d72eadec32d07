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
  // Where the ids are divided into records, they are followed by the end of each, in 8 bytes.
  int64_t records = 0;

  // Throws Error (kInvalidArgument) for an id outside the vocabulary. Safe from any thread.
  std::vector<int32_t> Read(Range tokens, int64_t vocab_size) const;
  // The places of the ids of some records.
  std::vector<Range> Locate(Range some_records) const;

  // Throws Error (kReplaced) if the file has been written to since it was opened.
  void RequireUnwritten(FileSystem& fs) const;
};

}  // namespace shardkeep::train
