// Runs an operation again and again on a MemoryDisk, with a fault at each of its calls in turn and
// a power cut after each, and checks all that this can leave.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/context.h"
#include "tests/support/faulty_file_system.h"

namespace shardkeep::testing {

// An operation on a disk. All ranks of a job call it together.
using Operation = std::function<void(const Context&)>;

// Returns the context of one rank with one thread, which discards its notes.
Context QuietContext(FileSystem& fs);

struct JobOptions {
  int ranks = 1;
  int lag = 0;
  std::function<Fault(int rank, const Call&)> hook;
};

// Runs `operation` on `disk`. Each rank gets a view of its own, and one thread, so that a rank's
// calls always come in the same order. Returns the Error that all ranks threw, if any.
std::optional<Error> RunJob(SharedDisk& disk, const Operation& operation,
                            const JobOptions& options = {});

struct Scenario {
  MemoryDisk start;
  Operation operation;
  // Names the state that a reader finds. Throws if it is not whole.
  std::function<std::string(FileSystem&)> observe;
  // The states that are allowed only until the operation has returned.
  std::set<std::string> old_states;
  std::set<std::string> new_states;
  // Does the operation's work on whatever it left, on one rank. It throws if leftover files remain.
  Operation recover;
  // If this is set, it runs before each call of rank 0, as another program on the same disk would.
  std::function<void(const Call&, FileSystem&)> bystander;
};

struct Findings {
  std::string violation;  // The first violation and how it came about, or empty if there is none.
  int64_t calls = 0;      // The calls that all ranks make when nothing fails.
  int64_t faults = 0;     // The number of runs with a fault.
  int64_t power_cuts = 0;
  int64_t disks = 0;  // The number of different disks that the faults and power cuts left.
  std::set<std::string> states;
};

// Tries every fault at every call of every rank, and power cuts at every moment of those runs and
// of one without a fault. Each disk that results must show an allowed state, and then recover.
Findings CheckEveryCall(const Scenario& scenario, int ranks);

// Kills the operation at every call, and tries power cuts at every moment of the recovery.
Findings CheckEveryRecovery(const Scenario& scenario);

// The syncs of the operation, named by their path without ids: "/run/step-00000010", or with "#2"
// for a rank's second sync of it. The ranks' syncs of one name count as one.
struct SyncVerdicts {
  // The syncs without which some power cut leaves a state that is not allowed.
  std::vector<std::string> needed;
  std::vector<std::string> spare;
};
SyncVerdicts DropEachSync(const Scenario& scenario, int ranks);

}  // namespace shardkeep::testing
