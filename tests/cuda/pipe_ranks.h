// Connects two processes of a test through named pipes, so that they need neither MPI nor Gloo.
#pragma once

#include <memory>
#include <string>

#include "ckpt/dist/communicator.h"

namespace shardkeep::testing {

// Returns the communicator of `rank`, which is 0 or 1. Its pipes have names that start with
// `prefix`. Both ranks must call this together. Making a connection has no time-out.
std::unique_ptr<Communicator> ConnectThroughPipes(const std::string& prefix, int rank);

}  // namespace shardkeep::testing
