// A Communicator over Gloo, for jobs under torchrun or srun. It is compiled only when Shardkeep is
// built with Gloo.
#pragma once

#include <memory>

#include "ckpt/dist/communicator.h"
#include "ckpt/dist/launcher.h"

namespace shardkeep {

// Connects the ranks of `launch`, which has an address and a port unless there is only one rank.
// Throws Error (kTimeout) if some do not come in time. All ranks must call this together.
//
// When a rank exits or hangs, the others' calls throw Error (kTimeout) and name it, by its rank in
// `launch`. What Split, Duplicate and OpenChannel return has connections of its own: it may be used
// by another thread, outlive its parent and fail apart from it. When a host vanishes, all of them
// fail and name it. No destructor waits for another rank.
std::unique_ptr<Communicator> StartGlooWorld(const Launch& launch, Timeout timeout);

}  // namespace shardkeep
