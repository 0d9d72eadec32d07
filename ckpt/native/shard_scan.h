// Verifies the bytes of one shard file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/native/native_source.h"

namespace shardkeep {

// Holds one shard's index, matched against the manifest, and checks the file's bytes in any number
// of independent stretches.
class ShardScan {
 public:
  struct Findings {
    struct BadBlock {
      PieceKey key;
      Range bytes;
    };

    std::vector<BadBlock> bad_blocks;
    // What the stretch contributes to each digest.
    std::vector<std::pair<PieceKey, uint64_t>> terms;
    uint64_t skeleton_remainder = 0;
  };

  // Reads the index from the disk. Throws Error (kCorrupt) if the file is missing or of another
  // size, or if the index is damaged or lists a piece that the manifest does not place here.
  ShardScan(const NativeSource& source, size_t file);

  // Returns the value to which the `skeleton_remainder`s of the whole file must add up.
  uint64_t expected_skeleton_remainder() const;

  int64_t payload_bytes() const;

  // Checks the blocks and the skeleton bytes that end in `stretch`. `buffer` must be aligned, and
  // longer than the stretch by kScanSlackBytes. It is safe from any thread.
  Findings Scan(Range stretch, std::byte* buffer) const;

  static constexpr int64_t kScanSlackBytes = kMaxBlockBytes + 2 * kDirectAlignment;

 private:
  struct Item {
    const IndexEntry* entry;
    std::optional<Box> box;  // The piece's box. It is empty for an object.
  };

  Item Match(const IndexEntry& entry) const;
  std::vector<Item>::const_iterator FirstEndingAfter(int64_t offset) const;
  int64_t BlockStart(int64_t offset) const;
  void ScanItem(const Item& item, Range bytes, const std::byte* data, Findings& findings) const;

  const NativeSource& source_;
  size_t file_;
  ShardIndex index_;
  int64_t index_offset_;
  std::vector<Item> items_;  // The entries of the index, in the order of the file.
};

}  // namespace shardkeep
