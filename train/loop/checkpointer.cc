#include "train/loop/checkpointer.h"

#include <chrono>
#include <utility>

namespace shardkeep::train {

Checkpointer::Checkpointer(RunManager& run, bool async, std::function<StateDict()> describe,
                           const Context& context)
    : run_(run), async_(async), describe_(std::move(describe)), group_(context.group()) {}

void Checkpointer::Timed(const std::function<void()>& wait) {
  const auto start = std::chrono::steady_clock::now();
  wait();
  lost_seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void Checkpointer::Prepare() {
  if (async_) Timed([&] { run_.Prepare(describe_()); });
}

void Checkpointer::OnOptimizerStep() {
  if (in_flight_) Timed([&] { in_flight_->WaitUntilCopied(); });
}

void Checkpointer::OnStepEnd(const StepEnd& end) {
  if (in_flight_) {
    // Checking after every step lets a failed save end the job now, and not a whole interval of
    // lost work later.
    uint64_t is_done = in_flight_->IsDone() ? 1 : 0;
    group_.AllReduce({&is_done, 1}, Reduction::kMin);
    if (is_done != 0) std::exchange(in_flight_, std::nullopt)->Wait();
  }
  if (!end.is_saved) return;
  Timed([&] {
    run_.Spare(spared_);
    // The last step is saved synchronously, since there is nothing for a copy to overlap with.
    if (async_ && !end.is_last) {
      in_flight_ =
          run_.SaveAsync(end.step, describe_(), {.background_copy = true, .metric = metric_});
    } else {
      run_.Save(end.step, describe_(), {.metric = metric_});
    }
  });
}

}  // namespace shardkeep::train
