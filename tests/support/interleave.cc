#include "tests/support/interleave.h"

#include <algorithm>
#include <future>

#include <fmt/core.h>
#include <gtest/gtest.h>

namespace shardkeep::testing {
namespace {

bool IsCounted(const Call& call, Turns turns) {
  const auto is_one_of = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, call.name) > 0;
  };
  return is_one_of({"create", "mkdir", "rename", "link", "remove"}) ||
         (turns == Turns::kFour && is_one_of({"open", "stat", "list", "chmod", "sync_directory"}));
}

// An operation on a thread of its own, which waits before one of its calls.
class PausedJob {
 public:
  // Returns once the operation has paused, or has ended without reaching the call to pause at.
  PausedJob(SharedDisk& disk, const Operation& operation, Turns turns, int64_t pause_at) {
    if (turns == Turns::kThree) {
      result_ = std::async(std::launch::deferred, RunJob, std::ref(disk), operation, JobOptions());
      result_.wait();
      return;
    }
    const auto pause = [this, turns, pause_at](int, const Call& call) {
      if (!IsCounted(call, turns) || counted_++ != pause_at) return Fault::kNone;
      paused_ = true;
      stopped_.set_value();
      resumed_.get_future().wait();
      return Fault::kNone;
    };
    std::future<void> stopped = stopped_.get_future();
    result_ = std::async(std::launch::async, [&, pause] {
      const std::shared_ptr<void> at_end(nullptr, [this](void*) {
        if (!paused_) stopped_.set_value();
      });
      return RunJob(disk, operation, {.hook = pause});
    });
    stopped.wait();
  }

  bool paused() const { return paused_; }

  std::optional<Error> Finish() {
    resumed_.set_value();
    return result_.get();
  }

 private:
  int64_t counted_ = 0;
  bool paused_ = false;
  std::promise<void> stopped_;
  std::promise<void> resumed_;
  std::future<std::optional<Error>> result_;
};

}  // namespace

int64_t ForEachInterleaving(const MemoryDisk& start, const Operation& first,
                            const Operation& second, Turns turns,
                            const std::function<void(const Interleaving&)>& check) {
  int64_t runs = 0;
  bool first_paused = true;
  for (int64_t i = 0; first_paused; ++i) {
    bool second_paused = true;
    for (int64_t j = 0; second_paused; ++j) {
      SCOPED_TRACE(fmt::format("turns after call {} of the first and {} of the second", i, j));
      Interleaving outcome;
      SharedDisk disk(start);
      disk.watcher = [&](const MemoryDisk& now) { outcome.moments.push_back(now); };
      std::optional<PausedJob> other;
      const auto yield = [&](int, const Call& call) {
        if (call.number == i) other.emplace(disk, second, turns, j);
        return Fault::kNone;
      };
      try {
        outcome.first_error = RunJob(disk, first, {.hook = yield});
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
      first_paused = other.has_value();
      if (!other) other.emplace(disk, second, Turns::kThree, 0);
      second_paused = other->paused();
      outcome.second_error = other->Finish();
      outcome.end = disk.Snapshot();
      check(outcome);
      ++runs;
      if (::testing::Test::HasFailure()) return runs;
    }
  }
  return runs;
}

}  // namespace shardkeep::testing
