#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "ckpt/base/bytes.h"
#include "ckpt/context.h"
#include "ckpt/dist/group.h"
#include "ckpt/model/state_dict.h"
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

// What a save has written and what it has cost. The sizes are the whole job's, and the same on all
// ranks. The times are this rank's.
struct SaveReport {
  // The size of the stored tensors and objects. Replicas and aliases count once.
  int64_t bytes = 0;
  // The size of the files that the save committed, with their headers and the manifest.
  int64_t bytes_written = 0;
  // The time from the call until the checkpoint was on disk and a run's old steps were removed.
  double seconds = 0;
  // The part of `seconds` in which the caller could not go on. That is all of a blocking save. Of
  // an asynchronous one it is the call, with its wait for the previous save, and later waits for a
  // background copy. A wait for the end of the save does not count.
  double stall_seconds = 0;
};

// Collective. Writes what the ranks hold between them as one checkpoint, in the directory `path` on
// storage that all of them see and name alike. Their pieces must cover every tensor exactly once,
// apart from replicas: equal boxes on different ranks, which are compared and stored once.
//
// On return the checkpoint is on disk. If a rank fails, or is killed, or the power goes, the path
// holds the whole old checkpoint or the whole new one. A failure throws the same Error on all
// ranks. Tensors are not copied, and must not change during the call. Each thread needs a buffer of
// 4 MiB.
SaveReport Save(const StateDict& state, const std::string& path, const Context& context = {},
                const SaveOptions& options = {});

}  // namespace shardkeep
