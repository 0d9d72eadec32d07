#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/state_dict.h"

namespace shardkeep {

// Collective: called once on every rank, in the background for an asynchronous save, with ranks
// that it may talk to. Rank 0's result becomes the checkpoint's `Contents::metadata`.
using MetadataMaker = std::function<Attributes(const Group& group)>;

struct SaveOptions {
  // Replace a checkpoint that is at the path. Other files in its directory stay.
  bool overwrite = false;
  // Recorded in the checkpoint, so that a resume notices a step's directory that was renamed.
  std::optional<int64_t> step;
  MetadataMaker metadata;
};

// Collective. Writes what the ranks hold between them as one checkpoint, in the directory `path` on
// storage that all of them see and name alike. Their pieces must cover every tensor exactly once,
// apart from replicas: equal boxes on different ranks, which are compared and stored once.
//
// On return the checkpoint is on disk. If a rank fails, or is killed, or the power goes, the path
// holds the whole old checkpoint or the whole new one. A failure throws the same Error on all
// ranks. Tensors are not copied, and must not change during the call. Each thread needs a buffer of
// 4 MiB.
void Save(const StateDict& state, const std::string& path, const Context& context = {},
          const SaveOptions& options = {});

}  // namespace shardkeep
