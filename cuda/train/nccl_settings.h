// The settings of NCCL that training relies on. NCCL takes them from the environment alone.
#pragma once

#include <vector>

#include "ckpt/base/error.h"

namespace shardkeep::cuda {

// Gives a default to each of these variables that is not set, so that communicators can run at once
// and sums are reproducible. Call it before any call of NCCL's. NCCL's configuration files set only
// variables that are not set, so the defaults take precedence over them. Other threads may read the
// environment meanwhile, but must not change it.
void SetNcclDefaults();

struct NcclSettings {
  // Whether NCCL is known to start the kernels of all communicators in the order of their calls.
  bool orders_launches = false;
  std::vector<Note> notes;  // What the user should know about settings that are not the defaults.
};

// Returns the settings that are in effect. Call it once a communicator exists, since NCCL has added
// its configuration files to the environment by then.
NcclSettings ReadNcclSettings();

}  // namespace shardkeep::cuda
