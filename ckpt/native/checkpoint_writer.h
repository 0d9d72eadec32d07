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
  SegmentWriter::Filler read;  // Reads the object's stored form. It is safe from any thread.
};

// One rank's share of a checkpoint.
struct WriteJob {
  // The tensors of the checkpoint. The catalog is borrowed, and is the same on all ranks.
  const Catalog* catalog = nullptr;
  int64_t file_count = 0;  // The number of files that the catalog refers to, on all ranks.
  Attributes metadata;     // Only that of rank 0 is stored.
  // The tensors of the catalog that are copies of differing replicas. Its `layout` holds only this
  // rank's terms.
  CopyTable copies;
  // The digest that each tensor must turn out to have, where one is known. The list may be empty.
  std::vector<std::optional<uint64_t>> expected_digests;

  std::vector<ShardContents> shards;    // The shards that this rank writes, without their objects.
  std::vector<OutgoingObject> objects;  // This rank's objects, sorted by name.
  int64_t files_at_once = 1;
  int64_t segment_bytes = kDefaultSegmentBytes;

  // Gives each of the writers all its pieces, and adds their bytes to the meter. It is called once
  // for each batch of up to `files_at_once` shards.
  std::function<void(std::span<const std::unique_ptr<ShardWriter>>, ProgressMeter&)> write_pieces;

  // If this is set, every rank calls it once all shards are written, so it may be collective. To
  // prevent the commit, it must throw or return false on all ranks.
  std::function<bool()> may_commit;
};

struct WrittenCheckpoint {
  CopyTable copies;  // On rank 0, the tensors and objects that were stored in several copies.
  SaveReport sizes;  // The sizes of the save. The times are left at zero.
};

// Writes the shards into `directory` and commits them, or throws the same Error on every rank.
// Returns nothing if `job.may_commit` has prevented the commit. It uses `overwrite`, `step`,
// `extensions` and `metric` of `options`. All ranks must call this together.
std::optional<WrittenCheckpoint> WriteCheckpoint(const std::string& directory, WriteJob job,
                                                 const Context& context,
                                                 const SaveOptions& options);

}  // namespace shardkeep
