// Explains a job whose ranks were given a loopback address for rank 0.
#pragma once

#include <optional>
#include <string>

#include "ckpt/dist/launcher.h"

namespace shardkeep {

// Returns sentences that name the cause and the cure if the address of rank 0 is a loopback address
// on this host, and the job may have other hosts. Returns nothing otherwise. Only the resolver's
// own time-outs apply.
std::optional<std::string> LoopbackAdvice(const Launch& launch);

}  // namespace shardkeep
