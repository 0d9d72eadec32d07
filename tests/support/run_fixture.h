// A run directory, with small jobs that save into it and resume from it.
#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "ckpt/native/format/file_names.h"
#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {

// A rank's share of weights and moments, whose values encode the step and their own position.
class ToyTraining {
 public:
  static constexpr int64_t kElements = 12;

  explicit ToyTraining(const Context& context, int64_t step = -1)
      : mine_(ChunkRange(kElements, context.group().size(), context.group().rank())),
        memory_(2 * mine_.size()) {
    const Sharding shard = Narrow(Whole("w", {kElements}), 0, mine_.begin, mine_.end);
    state.Add(Fused(0, {Prefixed(shard, "model."), Prefixed(shard, "optimizer.")}), DType::kI64,
              memory_.data());
    GoTo(step);
  }

  void GoTo(int64_t step) {
    std::ranges::copy(ValuesAt(step), memory_.begin());
    state.SetObject("step", step);
  }

  bool IsAt(int64_t step) const {
    return memory_ == ValuesAt(step) && state.object("step") == step;
  }

  StateDict state;

 private:
  std::vector<int64_t> ValuesAt(int64_t step) const {
    std::vector<int64_t> values;
    for (const int64_t kind : {0, 1}) {
      for (int64_t i = mine_.begin; i < mine_.end; ++i)
        values.push_back(1000 * step + 100 * kind + i);
    }
    return values;
  }

  Range mine_;
  std::vector<int64_t> memory_;
};

class RunFixture : public ::testing::Test {
 protected:
  void Train(const std::vector<int64_t>& steps, const Retention& retention = {}) {
    const auto job = [&](const Context& context, int) {
      ToyTraining training(context);
      RunManager manager(run, context, retention);
      for (const int64_t step : steps) {
        training.GoTo(step);
        if (step % 20 == 0) {
          manager.Save(step, training.state);
        } else {
          manager.SaveAsync(step, training.state);
        }
      }
    };
    RunRanks(2, job, base);
  }

  // Resumes on three ranks, and expects their state to be that of the resumed step.
  std::optional<Resumed> Resume() {
    std::optional<Resumed> result;
    const auto job = [&](const Context& context, int rank) {
      ToyTraining training(context);
      const std::optional<Resumed> resumed = RunManager(run, context).Resume(training.state);
      EXPECT_TRUE(training.IsAt(resumed ? resumed->step : -1));
      if (rank == 0) result = resumed;
    };
    RunRanks(3, job, base);
    return result;
  }

  // Runs a job on two ranks that resumes `from`, or else the newest step, and then saves `steps`.
  void GoOn(std::optional<int64_t> from, const std::vector<int64_t>& steps,
            const Retention& retention = {}) {
    const auto job = [&](const Context& context, int) {
      ToyTraining training(context);
      RunManager manager(run, context, retention);
      const int64_t resumed = manager.Resume(training.state, {}, {.step = from}).value().step;
      EXPECT_TRUE(training.IsAt(from.value_or(resumed)));
      for (const int64_t step : steps) {
        training.GoTo(step);
        manager.SaveAsync(step, training.state);
      }
    };
    RunRanks(2, job, base);
  }

  std::vector<int64_t> Abandoned() {
    std::vector<int64_t> steps;
    for (const StepInfo& info : InspectRun(fs, run)) {
      if (info.state == StepState::kAbandoned) steps.push_back(info.step);
    }
    return steps;
  }

  std::vector<std::string> Markers() const {
    std::vector<std::string> paths;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(run)) {
      if (ParseMarkerName(entry.path().filename().string())) paths.push_back(entry.path());
    }
    return paths;
  }

  std::string PathOf(int64_t step) const { return run + "/" + StepName(step); }
  std::vector<int64_t> Steps() { return ListSteps(fs, run); }

  // Damages the last weight of the second rank in `step`.
  void DamagePayload(int64_t step) {
    const std::string shard = ShardsIn(PathOf(step)).at(1);
    std::string wanted;
    AppendScalar(wanted, 1000 * step + ToyTraining::kElements - 2);
    AppendScalar(wanted, 1000 * step + ToyTraining::kElements - 1);
    FlipBit(shard, 8 * static_cast<int64_t>(Slurp(shard).find(wanted)));
  }

  // Leaves `step` as a job would that is killed when only rank 0 has written.
  void LeaveUnfinished(int64_t step) {
    Train({step});
    const std::vector<std::string> shards = ShardsIn(PathOf(step));
    const uint64_t save_id =
        ParseShardName(std::filesystem::path(shards.at(0)).filename().string()).value();
    std::filesystem::remove(shards.at(1));
    std::filesystem::remove(PathOf(step) + "/manifest");
    Spill(PathOf(step) + "/" + PendingName(save_id), "");
    notes.clear();
  }

  TempDir dir;
  std::string run = dir / "run";
  HookedFileSystem fs;
  std::vector<std::string> notes;
  Context base{.file_system = &fs,
               .on_note = [this](const std::string& note) { notes.push_back(note); }};
};

}  // namespace shardkeep::testing
