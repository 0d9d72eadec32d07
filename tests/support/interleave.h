// Runs two processes on one disk, which take turns at chosen calls.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "tests/support/crash_check.h"

namespace shardkeep::testing {

struct Interleaving {
  std::optional<Error> first_error;
  std::optional<Error> second_error;
  MemoryDisk end;
  std::vector<MemoryDisk> moments;  // The disk after each call that may have changed it.
};

enum class Turns : uint8_t {
  kThree,  // The first runs for i calls, the second to its end, and then the first to its end.
  // The first runs for i calls, the second for j, and then each in turn to its end. Calls of the
  // second on its open files are not counted, since the first cannot tell them apart.
  kFour,
  // The turns are those of kFour, but the first only reads, so only the second's changes of names
  // are counted.
  kFourWithReader,
};

// Runs both operations, each on one rank, for every i and j, and passes each outcome to `check`.
// Stops at the first failure of the test. Returns the number of runs.
int64_t ForEachInterleaving(const MemoryDisk& start, const Operation& first,
                            const Operation& second, Turns turns,
                            const std::function<void(const Interleaving&)>& check);

}  // namespace shardkeep::testing
