// The part of writing a native checkpoint that is the same whether the bytes come from memory or
// from a Source.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/base/progress.h"
#include "ckpt/context.h"
#include "ckpt/native/shard_writer.h"
#include "ckpt/plan/object_plan.h"
#include "ckpt/save.h"

namespace shardkeep {

struct OutgoingObject {
  ObjectOffer offer;
  SegmentWriter::Filler read;  // Gives its stored form. Safe from any thread.
};

// One rank's share of a checkpoint.
struct WriteJob {
  Catalog catalog;         // The tensors of the checkpoint. It is the same on all ranks.
  int64_t file_count = 0;  // The number of files that the catalog refers to, on all ranks.
  Attributes metadata;     // Only that of rank 0 is stored.
  // The tensors of the catalog that are copies, with this rank's terms of the layout.
  CopyTable copies;
  // Empty, or for each tensor the digest that it must come out with, if one is known.
  std::vector<std::optional<uint64_t>> expected_digests;

  std::vector<ShardContents> shards;    // That this rank writes, without their objects.
  std::vector<OutgoingObject> objects;  // Sorted by name.
  int64_t files_at_once = 1;
  int64_t segment_bytes = kDefaultSegmentBytes;

  // Puts all pieces of some of `shards`, and counts their bytes.
  std::function<void(std::span<const std::unique_ptr<ShardWriter>>, ProgressMeter&)> write_pieces;

  // If set: collective, and called once all shards are written. To prevent the commit, it
  // throws or returns false on all ranks.
  std::function<bool()> may_commit;
};

struct WrittenCheckpoint {
  CopyTable copies;  // On rank 0, the tensors and objects that were stored in several copies.
  SaveReport sizes;  // It has no times.
};

// Collective. Writes the shards and commits them, or throws the same Error on every rank.
// Returns nothing if `may_commit` has prevented the commit.
std::optional<WrittenCheckpoint> WriteCheckpoint(const std::string& directory, WriteJob job,
                                                 const Context& context,
                                                 const SaveOptions& options);

}  // namespace shardkeep
