#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ckpt/io/segment_writer.h"
#include "ckpt/native/format/manifest.h"
#include "ckpt/native/format/shard_index.h"
#include "ckpt/native/format/skeleton.h"

namespace shardkeep {

// What goes into one shard file. Its "items" are the pieces, then the objects.
struct ShardContents {
  int64_t file = 0;
  std::vector<StoredPiece> pieces;           // Sorted.
  std::vector<size_t> objects;               // Places in the manifest, ascending.
  std::shared_ptr<const Skeleton> skeleton;  // Of the pieces, if it is known already.
};

// About how large the index of a shard with this much payload can get.
int64_t IndexBytesAtMost(int64_t payload_bytes);

// Writes one shard: skeleton, payload and index. Payload is copied into the write buffers a block
// at a time, and checksummed while that block is still in the cache.
class ShardWriter {
 public:
  // Creates the file. `manifest`, which needs no digests or shard records yet, and `contents` are
  // borrowed.
  ShardWriter(FileSystem& fs, const std::string& directory, const Manifest& manifest,
              const ShardContents& contents, int64_t segment_bytes, BufferPool& buffers);

  const ShardContents& contents() const { return contents_; }

  // Where an item lies in the file.
  Range RangeOf(size_t item) const { return index_.entries[item].extent.range(); }

  // Has `fill` produce the bytes at `positions` of an item; its offsets count from the item's
  // start. Safe from any thread, in any order. Each byte must be given exactly once.
  void Put(size_t item, Range positions, const SegmentWriter::Filler& fill);
  void Put(size_t item, int64_t position, ByteSpan data);

  // What a complete item contributes to the digest of its tensor or object.
  uint64_t TermOf(size_t item) const { return terms_[item]; }

  // Writes the index and syncs the file, but not its directory.
  ShardRecord Finish();

 private:
  int64_t LayOut();
  void WriteSkeleton(Range range);

  const Manifest& manifest_;
  const ShardContents& contents_;
  std::shared_ptr<const Skeleton> skeleton_;
  ShardIndex index_;  // Until Finish, its checksums are remainders that parts are added to.
  std::vector<int64_t> gap_begins_;  // Per item: where the skeleton just before it starts.
  int64_t last_gap_begin_ = 0;
  int64_t index_offset_ = 0;
  std::vector<uint64_t> terms_;
  SegmentWriter out_;
};

}  // namespace shardkeep
