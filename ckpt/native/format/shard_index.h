// The end of a shard file: where its pieces are, and their checksums. See docs/format.md.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/extent.h"
#include "ckpt/native/format/manifest.h"

namespace shardkeep {

inline constexpr int64_t kShardFooterBytes = 24;

// Names a piece without reference to how its cut is encoded.
struct PieceKey {
  static constexpr uint8_t kTensor = 0;
  static constexpr uint8_t kObject = 1;

  uint8_t kind = kTensor;
  uint64_t item = 0;          // Its place in the manifest's list of that kind.
  int64_t first_element = 0;  // In the whole tensor's row-major order.

  friend auto operator<=>(const PieceKey&, const PieceKey&) = default;
};

PieceKey KeyOf(size_t tensor_number, const TensorInfo& tensor, const Box& piece);

struct IndexEntry {
  PieceKey key;
  Extent extent;
};

struct ShardIndex {
  uint64_t save_id = 0;
  int64_t file = 0;
  // Of all bytes before the index, with zeros in place of the extents.
  uint64_t skeleton_crc = 0;
  std::vector<IndexEntry> entries;  // Sorted by key.

  const IndexEntry* Find(const PieceKey& key) const;

  // The numbers of the entries, by their offset in the file.
  std::vector<size_t> FileOrder() const;
};

// The index and the footer after it. Their size does not depend on the checksums' values.
std::string EncodeShardTail(const ShardIndex& index);

// What the manifest says of a shard that has this tail at `offset`.
ShardRecord RecordOf(std::string_view tail, int64_t offset);

// Where the tail lies in the file.
Range TailRange(const ShardRecord& record);

// Checks `tail` against the manifest, and that its extents are disjoint and inside the file.
// Throws Error (kCorrupt), naming `path`.
ShardIndex DecodeShardTail(std::string_view tail, const Manifest& manifest, int64_t file,
                           const std::string& path);

}  // namespace shardkeep
