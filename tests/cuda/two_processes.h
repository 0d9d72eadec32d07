// Runs a test's body as the two ranks of a job, each in a new process of this program.
#pragma once

#include <array>
#include <chrono>
#include <string>

#include "ckpt/dist/launcher.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {

struct TwoProcesses {
  // The variables to add for each rank. Those of NCCL are not inherited, apart from NCCL_DEBUG and
  // NCCL_DEBUG_SUBSYS.
  std::array<Environment, 2> variables;
  std::chrono::seconds time_limit{70};
};

// Starts this program twice with the current test alone. In those processes the same call runs
// `body` and returns an empty string, so a test may call this only once.
//
// In the first process it returns an empty string if both ranks have come to the end of `body` and
// passed. Otherwise it returns what went wrong, with their output. They are killed at the time
// limit, or if the first process dies, and their temporary files are removed.
std::string FailureInTwoProcesses(const TwoProcesses& job, const RankBody& body);

// Returns whether FailureInTwoProcesses has started this process.
bool IsOneOfTwoProcesses();

}  // namespace shardkeep::testing
