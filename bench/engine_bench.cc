// Measures the engine beside the machine's limits. Run it through bench/run.
//
// Machines are noisy, so every figure is the median over several rounds of a ratio of two times.
// The two are taken one after the other, in an order that alternates.
#include <algorithm>
#include <cstdio>

#include <fmt/core.h>

#include "bench/gpt2_state.h"
#include "bench/hardware_limits.h"
#include "bench/timing.h"
#include "ckpt/base/text.h"
#include "ckpt/dist/mpi_communicator.h"
#include "ckpt/shardkeep.h"

namespace shardkeep::bench {
namespace {

// An action to time, and the actions that run untimed before and after it.
struct Contender {
  Action timed;
  Action before = [] {};
  Action after = [] {};
};

class Benchmark {
 public:
  Benchmark(Communicator& world, const std::string& directory, int rounds)
      : context_{.communicator = &world},
        rank_(world.rank()),
        rounds_(rounds),
        path_(directory + "/checkpoint"),
        plain_path_(fmt::format("{}/plain-{}", directory, rank_)),
        rows_(0, rank_, world.size()),
        target_(0, rank_, world.size()),
        columns_(1, rank_, world.size()) {
    rows_.Fill();
    total_bytes_ = rows_.memory().size();
    context_.group().AllReduce({&total_bytes_, 1}, Reduction::kSum);
    Print(fmt::format(
        "GPT-2 training state: {:.2f} GB in {} tensors on {} ranks; medians of {} rounds\n",
        static_cast<double>(total_bytes_) / 1e9, rows_.dict().tensors().size(), world.size(),
        rounds));
    Print(fmt::format("{:<28}{:>10}{:>27}{:>8}{:>14}{:>8}", "", "Shardkeep", "Limit", "Ratio",
                      "Range", "Target"));
  }

  void MeasureSave() {
    int64_t extra_bytes = 0;
    int64_t resident_bytes = 0;
    const Action clear = [&] {
      RemoveAndSettle(plain_path_);
      if (rank_ == 0) RemoveAndSettle(path_);
      resident_bytes = ResetPeakMemory();
    };
    const Action save = [&] { Save(rows_.dict(), path_, context_); };
    Compare(
        "Durable save", 95,
        {save, clear, [&] { extra_bytes = std::max(extra_bytes, PeakMemory() - resident_bytes); }},
        "O_DIRECT write",
        {[&] { WriteDirect(plain_path_, std::ssize(rows_.memory()), rows_.memory()); }, clear});
    Seconds({save, clear});
    shard_path_ = path_ + "/" + OpenCheckpoint(path_, context_)->contents().files.at(rank_).path;

    uint64_t inverted = ~static_cast<uint64_t>(extra_bytes);
    context_.group().AllReduce({&inverted, 1}, Reduction::kMin);
    extra_save_bytes_ = static_cast<int64_t>(~inverted);
  }

  void MeasureColdReads() {
    EvictFromCache(shard_path_);
    const Contender limit{[&] { ReadDirect(shard_path_); }};
    Compare("Cold load", 95, Loading(target_), "O_DIRECT read", limit);
    Compare("Verify", 90, {[&] { Require(Verify(path_, context_).ok()); }}, "O_DIRECT read", limit);
  }

  void MeasureWarmReads() {
    const Action warm = [&] { LoadIntoCache(shard_path_); };
    const Contender limit{
        [&] { std::memcpy(target_.memory().data(), rows_.memory().data(), rows_.memory().size()); },
        [&] { target_.Clear(); }};
    Compare("Warm load, same cut", 70, Loading(target_, warm), "memcpy", limit);
    Compare("Warm load, rows to columns", 30, Loading(columns_, warm), "memcpy", limit);
  }

  void MeasureStalls() {
    Print(fmt::format("\n{:<28}{:>10}{:>27}{:>8}{:>14}{:>8}", "Stall of an asynchronous save", "",
                      "", "Ratio", "Range", "Target"));
    Saver saver(context_);
    for (const bool background_copy : {false, true}) {
      SaveHandle handle;
      const Action save = [&] {
        handle = saver.SaveAsync(rows_.dict(), path_,
                                 {.overwrite = true, .background_copy = background_copy});
      };
      const Action copy = [&] {
        std::memcpy(target_.memory().data(), rows_.memory().data(), rows_.memory().size());
      };
      // The first save is of zeros, so that the check at the end would notice a stale snapshot.
      rows_.Clear();
      const double first = Stall([&] {
        save();
        handle.WaitUntilCopied();
      });
      saver.Wait();
      rows_.Fill();
      std::vector<double> stalls;
      std::vector<double> copies;
      std::vector<double> ratios;
      for (int round = 0; round < rounds_; ++round) {
        if (round % 2 == 0) copies.push_back(Stall(copy));
        stalls.push_back(Stall(save));
        saver.Wait();
        if (round % 2 == 1) copies.push_back(Stall(copy));
        ratios.push_back(stalls.back() / copies.back());
      }
      Seconds(Loading(target_));
      const double target = background_copy ? 0.05 : 1.25;
      const auto [lowest, highest] = std::ranges::minmax(ratios);
      Print(fmt::format("{:<28}{:>7.2f} ms{:>16}{:>8.2f} ms{:>8.3f}{:>14}{:>8}{}",
                        background_copy ? "  with the background copy" : "  after the first",
                        1e3 * Median(stalls), "memcpy", 1e3 * Median(copies), Median(ratios),
                        fmt::format("{:.2f} to {:.2f}", lowest, highest), target,
                        Median(ratios) <= target ? "" : "  missed"));
      Print(fmt::format("{:<28}{:>7.2f} ms",
                        background_copy ? "    until copied, once" : "    the first", 1e3 * first));
    }
  }

  void MeasureTheRest(const std::string& command) {
    Print(fmt::format("\nExtra memory of a save: {} per rank (target: at most 128 MiB)",
                      FormatBytes(extra_save_bytes_)));
    context_.group().OnRoot([&] {
      std::vector<double> version;
      std::vector<double> inspect;
      for (int i = 0; i < 5 * rounds_; ++i) {
        version.push_back(SecondsOf([&] { RunQuietly({command, "--version"}); }));
        inspect.push_back(SecondsOf([&] { RunQuietly({command, "inspect", path_}); }));
      }
      Print(fmt::format(
          "inspect: {:.1f} ms, {:.2f} x the {:.1f} ms of --version (target: at most 5 x)",
          1e3 * Median(inspect), Median(inspect) / Median(version), 1e3 * Median(version)));
    });
  }

 private:
  static void Require(bool right) {
    if (!right) throw std::runtime_error("the checkpoint came back wrong");
  }

  void Print(const std::string& line) const {
    if (rank_ != 0) return;
    std::puts(line.c_str());
    std::fflush(stdout);
  }

  Contender Loading(Gpt2State& state, const Action& prepare = [] {}) {
    return {[&] { Load(state.dict(), path_, context_); },
            [&state, prepare] {
              prepare();
              state.Clear();
            },
            [&] { Require(state.IsFilled()); }};
  }

  // Returns the seconds until the slowest rank has finished the contender's timed action.
  double Seconds(const Contender& contender) const {
    const Group group = context_.group();
    group.OnAll(contender.before);
    const double seconds = SecondsOf([&] {
      contender.timed();
      group.OnAll([] {});
    });
    group.OnAll(contender.after);
    return seconds;
  }

  // Returns the longest time that any rank spends in `action`. No barrier is timed, since it is no
  // part of a stall, and would wait for a core that the save has taken.
  double Stall(const Action& action) const {
    context_.group().OnAll([] {});
    uint64_t inverted = ~static_cast<uint64_t>(1e9 * SecondsOf(action));
    context_.group().AllReduce({&inverted, 1}, Reduction::kMin);
    return static_cast<double>(~inverted) / 1e9;
  }

  void Compare(const char* name, int target_percent, const Contender& engine,
               const char* limit_name, const Contender& limit) const {
    std::vector<double> engine_seconds;
    std::vector<double> limit_seconds;
    std::vector<double> percents;
    for (int round = 0; round < rounds_; ++round) {
      if (round % 2 == 0) engine_seconds.push_back(Seconds(engine));
      limit_seconds.push_back(Seconds(limit));
      if (round % 2 == 1) engine_seconds.push_back(Seconds(engine));
      percents.push_back(100 * limit_seconds.back() / engine_seconds.back());
    }
    const auto rate = [&](const std::vector<double>& seconds) {
      return fmt::format("{:.2f} GB/s", static_cast<double>(total_bytes_) / 1e9 / Median(seconds));
    };
    const auto [lowest, highest] = std::ranges::minmax(percents);
    Print(fmt::format("{:<28}{:>10}{:>16}{:>11}{:>7.0f}%{:>14}{:>7}%{}", name, rate(engine_seconds),
                      limit_name, rate(limit_seconds), Median(percents),
                      fmt::format("{:.0f} to {:.0f}%", lowest, highest), target_percent,
                      Median(percents) >= target_percent ? "" : "  missed"));
  }

  Context context_;
  int rank_;
  int rounds_;
  std::string path_;
  std::string plain_path_;
  std::string shard_path_;  // The path of this rank's shard.
  Gpt2State rows_;
  Gpt2State target_;
  Gpt2State columns_;
  uint64_t total_bytes_ = 0;
  int64_t extra_save_bytes_ = 0;
};

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  const int64_t rounds = argc == 4 ? shardkeep::ParseDecimal(argv[3]).value_or(0) : 0;
  if (rounds < 1 || rounds > 1000) {
    std::fputs("usage: mpirun -n 2 engine_bench SHARDKEEP_COMMAND EMPTY_DIRECTORY ROUNDS\n",
               stderr);
    return 2;
  }
  std::unique_ptr<shardkeep::Communicator> world;
  try {
    world = shardkeep::StartMpiWorld();
    shardkeep::bench::Benchmark benchmark(*world, argv[2], static_cast<int>(rounds));
    benchmark.MeasureSave();
    benchmark.MeasureColdReads();
    benchmark.MeasureWarmReads();
    benchmark.MeasureStalls();
    benchmark.MeasureTheRest(argv[1]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    std::_Exit(2);  // An orderly end of MPI would wait for ranks that know nothing of this error.
  }
}
