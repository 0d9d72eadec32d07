#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "ckpt/base/bytes.h"
#include "ckpt/dist/group.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// Of a process that converts a checkpoint.
inline constexpr int64_t kDefaultMaxMemoryBytes = kGiB;

// Collective: called once on every rank, in the background for an asynchronous save, with ranks
// that it may talk to. Rank 0's result becomes the checkpoint's `Contents::metadata`.
using MetadataMaker = std::function<Attributes(const Group& group)>;

struct SaveOptions {
  // Replace a checkpoint that is at the path. Other files in its directory stay.
  bool overwrite = false;
  // Recorded in the checkpoint, so that a resume notices a step's directory that was renamed.
  std::optional<int64_t> step;
  MetadataMaker metadata;
  // Further extensions of the manifest, in which a RunManager lists the steps that the save
  // abandons. Rank 0's count.
  Attributes extensions;
  // A figure such as the validation loss, by which a run finds its best steps. All ranks must give
  // the same, or the save fails. NaN is stored, but is never the best.
  std::optional<double> metric;
};

}  // namespace shardkeep
