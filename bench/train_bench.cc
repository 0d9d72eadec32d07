// Takes one training step for each line of standard input, so that training.py can let PyTorch take
// turns with it. It prints what each step cost as JSON.
#include <chrono>
#include <cstdio>
#include <iostream>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "ckpt/base/error.h"
#include "ckpt/dist/world.h"
#include "train/loop/trainer.h"

namespace shardkeep::train {
namespace {

using Clock = std::chrono::steady_clock;

double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

void Print(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

class Stopwatch final : public Callback {
 public:
  void OnStepStart(int64_t) override {
    std::string line;
    // Ending the run by an exception keeps the trainer from saving a checkpoint.
    if (!std::getline(std::cin, line)) throw Error(ErrorKind::kCancelled, "no more input");
    start_ = Clock::now();
  }
  void OnMicroBatchEnd(const Unit&) override { backward_end_ = Clock::now(); }
  void OnOptimizerStep() override { update_start_ = Clock::now(); }
  void OnMetrics(const StepMetrics& metrics) override {
    const Clock::time_point end = Clock::now();
    Print(fmt::format(R"({{"step": {}, "norm": {}, "adam": {}, "loss": {}}})",
                      Seconds(end - start_), Seconds(update_start_ - backward_end_),
                      Seconds(end - update_start_), metrics.loss));
  }

 private:
  Clock::time_point start_;
  Clock::time_point backward_end_;
  Clock::time_point update_start_;
};

// Runs the configuration at `path` with `changes`. With several ranks it only reports the memory,
// and takes no step.
void Run(const std::string& path, const std::vector<std::string>& changes) {
  const std::unique_ptr<Communicator> world = JoinWorld();
  const Context context{.communicator = world.get(), .on_note = [](const Note&) {}};
  Trainer trainer(ReadConfig(path, changes, context), context);
  if (context.group().rank() != 0) return;
  const Session& session = trainer.session();
  Print(fmt::format(R"({{"device": "{}", "weight_bytes": {}, "state_bytes": {}}})",
                    session.device().description(), session.strategy().buckets().weight_bytes(),
                    session.optimizer().state_bytes()));
  if (world) return;
  Stopwatch stopwatch;
  trainer.AddCallback(stopwatch);
  try {
    trainer.Fit();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCancelled) throw;
  }
}

}  // namespace
}  // namespace shardkeep::train

int main(int argc, char** argv) {
  try {
    if (argc < 2) throw std::invalid_argument("usage: train_bench CONFIG.toml [KEY=VALUE]...");
    shardkeep::train::Run(argv[1], {argv + 2, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
