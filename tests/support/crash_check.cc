#include "tests/support/crash_check.h"

#include <algorithm>
#include <map>
#include <memory>
#include <stdexcept>
#include <unordered_set>

#include <fmt/core.h>

#include "tests/support/power_cut.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using Hook = std::function<Fault(int rank, const Call&)>;

struct Run {
  std::optional<Error> error;
  std::vector<MemoryDisk> moments;  // The disk after each call that may have changed it.
  MemoryDisk end;
};

// Gives a name to each rank's syncs as they happen.
class SyncNamer {
 public:
  explicit SyncNamer(int ranks) : counts_(ranks) {}

  std::string Name(int rank, const Call& call) {
    const std::string path = ReplaceIds(call.path, [](const std::string&) { return "*"; });
    const int count = ++counts_[rank][path];
    return count == 1 ? path : fmt::format("{}#{}", path, count);
  }

 private:
  std::vector<std::map<std::string, int>> counts_;
};

class Checker {
 public:
  Checker(const Scenario& scenario, int ranks, bool recovers)
      : scenario_(scenario), ranks_(ranks), recovers_(recovers) {}

  Findings findings;

  bool ok() const { return findings.violation.empty(); }

  // Runs `operation` on the disk `start`. The disk's states are kept from the first fault on, since
  // the earlier ones are those of a run without that fault.
  Run Perform(const MemoryDisk& start, const Operation& operation, const Hook& hook,
              bool from_start) const {
    Run run;
    SharedDisk disk(start);
    FaultyFileSystem other(disk);
    std::atomic<bool> watching = from_start;
    disk.watcher = [&](const MemoryDisk& now) {
      if (watching) run.moments.push_back(now);
    };
    const auto before_call = [&](int rank, const Call& call) {
      if (rank == 0 && scenario_.bystander) scenario_.bystander(call, other);
      const Fault fault = hook ? hook(rank, call) : Fault::kNone;
      if (fault != Fault::kNone) watching = true;
      return fault;
    };
    run.error = RunJob(disk, operation, {.ranks = ranks_, .hook = before_call});
    run.end = disk.Snapshot();
    return run;
  }

  // Checks a run without faults, and returns each rank's calls.
  std::vector<std::vector<Call>> Rehearse() {
    std::vector<std::vector<Call>> calls(ranks_);
    const auto note = [&](int rank, const Call& call) {
      calls[rank].push_back(call);
      return Fault::kNone;
    };
    const Run run = Perform(scenario_.start, scenario_.operation, note, true);
    if (run.error) findings.violation = run.error->what();
    CutPower(scenario_.start, false, "at the start");
    Check(run, "without a fault");
    for (const std::vector<Call>& each : calls) findings.calls += std::ssize(each);
    return calls;
  }

  Run Inject(int rank, const Call& target, Fault fault) {
    bool hit = false;
    const auto inject = [&](int caller, const Call& call) {
      if (caller != rank || call.number != target.number) return Fault::kNone;
      hit = call.name == target.name;
      return hit ? fault : Fault::kNone;
    };
    Run run = Perform(scenario_.start, scenario_.operation, inject, false);
    if (!hit) throw std::logic_error("the calls of a rank differ from run to run");
    ++findings.faults;
    return run;
  }

  void Check(const Run& run, const std::string& story) {
    CheckDisk(run.end, !run.error, story);
    CutPower(run.end, !run.error, story);
    for (const MemoryDisk& moment : run.moments) CutPower(moment, false, story);
  }

 private:
  void CutPower(const MemoryDisk& disk, bool returned, const std::string& story) {
    if (!ok()) return;
    const std::string before = disk.Describe();
    if (!cut_[returned].insert(before).second) return;
    const std::string longer = fmt::format("{}, the power went in\n{}and", story, before);
    ForEachPowerCut(disk, [&](const MemoryDisk& after) {
      ++findings.power_cuts;
      CheckDisk(after, returned, longer);
    });
  }

  void CheckDisk(const MemoryDisk& disk, bool returned, const std::string& story) {
    if (!ok()) return;
    const std::string description = disk.Describe();
    try {
      auto [known, is_new] = states_.try_emplace(description);
      if (is_new) known->second = ObserveAndRecover(disk);
      const std::string& state = known->second;
      findings.states.insert(state);
      if (scenario_.new_states.contains(state)) return;
      if (!returned && scenario_.old_states.contains(state)) return;
      throw std::runtime_error(
          fmt::format("the state is '{}'{}", state, returned ? ", although it returned" : ""));
    } catch (const std::exception& error) {
      findings.violation = fmt::format("{}: {} it left\n{}", error.what(), story, description);
    }
  }

  std::string ObserveAndRecover(const MemoryDisk& disk) {
    ++findings.disks;
    SharedDisk shared(disk);
    FaultyFileSystem fs(shared);
    std::string state = scenario_.observe(fs);
    if (!recovers_) return state;
    scenario_.recover(QuietContext(fs));
    const std::string recovered = scenario_.observe(fs);
    if (!scenario_.new_states.contains(recovered)) {
      throw std::runtime_error(fmt::format("'{}' recovered to '{}'", state, recovered));
    }
    return state;
  }

  const Scenario& scenario_;
  int ranks_;
  bool recovers_;
  // The disks whose power cuts have been checked, by whether the operation had returned.
  std::map<bool, std::unordered_set<std::string>> cut_;
  // The state that was found on each disk, by the disk's description.
  std::map<std::string, std::string> states_;
};

std::string Story(Fault fault, int rank, const Call& call) {
  return fmt::format("after {} at call {} of rank {} ({} {})", FaultName(fault), call.number, rank,
                     call.name, call.path);
}

bool SaysFull(const Error& error) {
  return error.kind() == ErrorKind::kNoSpace &&
         std::string_view(error.what()).find("disk is full") != std::string_view::npos;
}

void CheckFault(Checker& checker, int rank, const Call& call, Fault fault) {
  Run run = checker.Inject(rank, call, fault);
  const std::string story = Story(fault, rank, call);
  if (fault == Fault::kNoSpace || fault == Fault::kStaysFull) {
    if (run.error && !SaysFull(*run.error)) {
      checker.findings.violation = fmt::format("{} the error is: {}", story, run.error->what());
    }
    // A removal that may not even rename has to unlink the manifest, and until its shards are gone
    // the step looks damaged.
    if (!run.error) run.moments.clear();
  }
  checker.Check(run, story);
}

}  // namespace

Context QuietContext(FileSystem& fs) {
  return {.file_system = &fs,
          .threads = 1,
          .timeout = std::chrono::minutes(1),
          .on_note = [](const std::string&) {}};
}

std::optional<Error> RunJob(SharedDisk& disk, const Operation& operation,
                            const JobOptions& options) {
  std::vector<std::unique_ptr<FaultyFileSystem>> views;
  for (int rank = 0; rank < options.ranks; ++rank) {
    views.push_back(std::make_unique<FaultyFileSystem>(disk, options.lag));
    if (!options.hook) continue;
    views.back()->hook = [&, rank](const Call& call) { return options.hook(rank, call); };
  }
  const auto body = [&](Context context, int rank) {
    context.file_system = views[rank].get();
    operation(context);
  };
  if (options.ranks > 1) return TryRanks(options.ranks, body, QuietContext(*views[0]));
  try {
    operation(QuietContext(*views[0]));
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

Findings CheckEveryCall(const Scenario& scenario, int ranks) {
  using enum Fault;
  Checker checker(scenario, ranks, true);
  const std::vector<std::vector<Call>> calls = checker.Rehearse();
  for (int rank = 0; rank < ranks; ++rank) {
    for (const Call& call : calls[rank]) {
      for (const Fault fault : {kError, kKill, kLostReply, kShortWrite, kNoSpace, kStaysFull}) {
        if (checker.ok() && CanHappen(fault, call)) CheckFault(checker, rank, call, fault);
      }
    }
  }
  return checker.findings;
}

Findings CheckEveryRecovery(const Scenario& scenario) {
  Checker checker(scenario, 1, false);
  const std::vector<Call> calls = checker.Rehearse()[0];
  std::unordered_set<std::string> seen;
  for (const Call& call : calls) {
    const MemoryDisk killed = checker.Inject(0, call, Fault::kKill).end;
    if (!checker.ok() || !seen.insert(killed.Describe()).second) continue;
    const Run recovery = checker.Perform(killed, scenario.recover, nullptr, true);
    if (recovery.error) checker.findings.violation = recovery.error->what();
    checker.Check(recovery, "in the recovery " + Story(Fault::kKill, 0, call));
  }
  return checker.findings;
}

SyncVerdicts DropEachSync(const Scenario& scenario, int ranks) {
  Checker checker(scenario, ranks, false);
  const std::vector<std::vector<Call>> calls = checker.Rehearse();
  if (!checker.ok()) throw std::logic_error("with all syncs, " + checker.findings.violation);
  std::vector<std::string> names;
  SyncNamer namer(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (const Call& call : calls[rank]) {
      if (!call.is_sync()) continue;
      const std::string name = namer.Name(rank, call);
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }

  SyncVerdicts verdicts;
  for (const std::string& name : names) {
    SyncNamer again(ranks);
    const auto drop = [&](int rank, const Call& call) {
      return call.is_sync() && again.Name(rank, call) == name ? Fault::kDoesNothing : Fault::kNone;
    };
    Checker mutant = checker;  // A copy need not look at the same disks again.
    mutant.Check(mutant.Perform(scenario.start, scenario.operation, drop, false), name);
    (mutant.ok() ? verdicts.spare : verdicts.needed).push_back(name);
  }
  return verdicts;
}

}  // namespace shardkeep::testing
