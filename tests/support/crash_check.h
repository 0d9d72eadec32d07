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

// Collective.
using Operation = std::function<void(const Context&)>;

// One rank with one thread, which keeps its notes to itself.
Context QuietContext(FileSystem& fs);

struct JobOptions {
  int ranks = 1;
  int lag = 0;
  std::function<Fault(int rank, const Call&)> hook;
};

// Gives each rank a view of its own, and one thread, so that a rank's calls always come in the same
// order. Returns the Error that all ranks threw, if any.
std::optional<Error> RunJob(SharedDisk& disk, const Operation& operation,
                            const JobOptions& options = {});

struct Scenario {
  MemoryDisk start;
  Operation operation;
  // Names the state that a reader finds. Throws if it is not whole.
  std::function<std::string(FileSystem&)> observe;
  std::set<std::string> old_states;  // Allowed only until the operation has returned.
  std::set<std::string> new_states;
  // Does the operation's work on whatever it left, on one rank. Throws if debris remains.
  Operation recover;
  // If set, runs before each call of rank 0, as another program on the same disk.
  std::function<void(const Call&, FileSystem&)> bystander;
};

struct Findings {
  std::string violation;  // The first, and how it came about; empty if there is none.
  int64_t calls = 0;      // Of all ranks, when nothing fails.
  int64_t faults = 0;     // Runs with a fault.
  int64_t power_cuts = 0;
  int64_t disks = 0;  // The different ones that all those left.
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
  std::vector<std::string>
      needed;  // Without it, some power cut leaves a state that is not allowed.
  std::vector<std::string> spare;
};
SyncVerdicts DropEachSync(const Scenario& scenario, int ranks);

}  // namespace shardkeep::testing
