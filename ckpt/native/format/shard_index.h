// The index at the end of a shard file, which says where the pieces are and holds their checksums.
// docs/format.md gives its bytes.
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
  uint64_t item = 0;  // The index in the manifest's list of tensors or of objects.
  // The row-major index of the piece's first element in the whole tensor.
  int64_t first_element = 0;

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
  // The CRC of all bytes before the index, with zeros in place of the extents.
  uint64_t skeleton_crc = 0;
  std::vector<IndexEntry> entries;  // The entries, sorted by key.

  const IndexEntry* Find(const PieceKey& key) const;

  // Returns the indices of the entries, in the order of their offsets in the file.
  std::vector<size_t> FileOrder() const;
};

// Returns the shard's tail: the index and the footer after it.
std::string EncodeShardTail(const ShardIndex& index);

// Returns the size of the result of EncodeShardTail, which does not depend on the checksums'
// values.
int64_t ShardTailBytes(const ShardIndex& index);

// Returns the manifest's record of a shard that has this `tail` at `offset`.
ShardRecord RecordOf(std::string_view tail, int64_t offset);

// Returns where the tail lies in the shard that `record` describes.
Range TailRange(const ShardRecord& record);

// Returns the index in `tail`, after checking it against the manifest, and checking that its
// extents are disjoint and inside the file. Throws Error (kCorrupt), which names `path`.
ShardIndex DecodeShardTail(std::string_view tail, const Manifest& manifest, int64_t file,
                           const std::string& path);

}  // namespace shardkeep
