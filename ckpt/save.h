#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/state_dict.h"
#include "ckpt/save_options.h"
#include "ckpt/save_report.h"

namespace shardkeep {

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
