// Holds a shard's HDF5 structure in memory, without its payload.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// A file in memory that is mostly zeros, which take no room.
class SparseImage {
 public:
  void Write(int64_t offset, ByteSpan data);
  void Read(int64_t offset, MutableByteSpan out) const;

  int64_t size() const { return size_; }
  void set_size(int64_t size) { size_ = size; }

 private:
  static constexpr int64_t kPageBytes = 1024;

  // The pages that have been written, by their offsets.
  std::map<int64_t, std::array<std::byte, kPageBytes>> pages_;
  int64_t size_ = 0;
};

}  // namespace shardkeep
