#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <list>
#include <memory>
#include <tuple>

#include <fmt/format.h>

#include "apps/command.h"
#include "apps/flag_wording.h"
#include "apps/output.h"
#include "apps/progress_bar.h"
#include "ckpt/base/text.h"
#include "ckpt/run/stop_signals.h"
#include "train/loop/trainer.h"
#include "train/strategy/fit.h"

namespace shardkeep {
namespace {

struct Options {
  std::string path;
  std::vector<std::string> changes;
};

// Returns the configuration key that corresponds to `option`, or "" if there is none.
std::string_view KeyOf(Option option) {
  switch (option) {
    case Option::kBest:
      return "checkpoint.best";
    case Option::kConfig:
      return "model.config";
    case Option::kResumeStep:
      return "checkpoint.resume_step";
    case Option::kTokenizer:
      return "data.tokenizer";
    default:
      return "";
  }
}

// Words `remedy` with the keys of the configuration, or returns nothing if one of its options has
// no key.
std::optional<std::string> KeyWording(const Remedy& remedy) {
  if (remedy.needs_conversion) {
    return FlagWording(remedy, {}).value_or("") + ", and give the result as model.from";
  }
  std::vector<std::string> actions;
  for (const auto& [option, is_set, values] : remedy.changes) {
    if (KeyOf(option).empty()) return std::nullopt;
    // A path is left to the user, since the configuration's paths are relative to its file.
    const bool is_path = option == Option::kConfig || option == Option::kTokenizer;
    const std::string value = is_set && !is_path && values.size() == 1 ? "=" + values[0] : "";
    actions.push_back(fmt::format("{} {}{}", is_set ? "set" : "leave out", KeyOf(option), value));
  }
  return fmt::to_string(fmt::join(actions, " and "));
}

std::atomic<bool> announces_stop = false;
std::atomic<bool> has_launcher = false;

void AnnounceStop(int number) {
  constexpr std::string_view kNews = "shardkeep: stopping after this step, to save it.\n";
  constexpr std::string_view kAdvice =
      "shardkeep: if the launcher does not wait for that, stop the job with SIGUSR1.\n";
  if (!announces_stop) return;
  if (write(STDERR_FILENO, kNews.data(), kNews.size()) > 0 && has_launcher && number != SIGUSR1) {
    std::ignore = write(STDERR_FILENO, kAdvice.data(), kAdvice.size());
  }
}

// Starts to catch `signals`, except those that the process was started to ignore. They stay caught
// until the process ends, so that one which comes during the last save does not change its exit
// status.
StopSignals& StopOn(std::vector<int> signals) {
  std::erase_if(signals, [](int number) {
    struct sigaction action = {};
    sigaction(number, nullptr, &action);
    return action.sa_handler == SIG_IGN;
  });
  static auto* const kept = new std::list<StopSignals>;
  return kept->emplace_back(std::move(signals), AnnounceStop);
}

// Prints `line` and flushes it, since a job's log is read while the job runs.
void Say(const std::string& line) {
  PrintLine(line);
  std::fflush(stdout);
}

class ProgressLines final : public train::Callback {
 public:
  explicit ProgressLines(const train::Trainer& trainer) : trainer_(trainer) {}

  void OnMetrics(const train::StepMetrics& metrics) override {
    constexpr double kWeightOfNewest = 0.1;
    pace_ = pace_ == 0 ? metrics.seconds : pace_ + kWeightOfNewest * (metrics.seconds - pace_);
    skipped_ += metrics.skipped ? 1 : 0;
    tokens_ += metrics.tokens;
    cropped_ += metrics.cropped;
    seconds_ += metrics.seconds;
    const train::Config::Train& plan = trainer_.config().train;
    if (metrics.step % plan.log_every != 0 && metrics.step != plan.steps && !metrics.skipped &&
        !metrics.validation_loss) {
      return;
    }
    std::string line = fmt::format(
        "step {}/{}  loss {:.4f}  grad norm {:.3g}  lr {:.3g}  {:.0f} tokens/s  {} left  "
        "{:.2f} s lost to checkpoints",
        metrics.step, plan.steps, metrics.loss, metrics.grad_norm, metrics.lr,
        static_cast<double>(tokens_) / seconds_,
        FormatDuration(
            static_cast<int64_t>(pace_ * static_cast<double>(plan.steps - metrics.step))),
        trainer_.checkpoint_seconds());
    if (metrics.validation_loss) {
      line += fmt::format("  validation loss {:.4f}", *metrics.validation_loss);
    }
    if (cropped_ > 0) line += fmt::format("  {} cropped", cropped_);
    if (metrics.skipped) line += "  SKIPPED: the gradient is not finite";
    Say(line);
    tokens_ = 0;
    cropped_ = 0;
    seconds_ = 0;
  }

  int64_t skipped() const { return skipped_; }

 private:
  const train::Trainer& trainer_;
  int64_t skipped_ = 0;
  double pace_ = 0;  // A moving average of the seconds for one step.
  // The sums over the steps since the last printed line.
  int64_t tokens_ = 0;
  int64_t cropped_ = 0;
  double seconds_ = 0;
};

void SayStart(const train::Trainer& trainer) {
  const train::Config& config = trainer.config();
  const train::Session& session = trainer.session();
  int64_t parameters = 0;
  for (const train::WeightInfo& weight : session.architecture().schema().weights) {
    parameters += ElementCount(weight.shape);
  }
  const train::GradientBuckets& buckets = session.strategy().buckets();
  Say(fmt::format("{} in {}, from {}", Counted(parameters, "parameter"),
                  AsciiLower(DTypeName(config.model.dtype)),
                  session.step() > 0          ? trainer.StepPath(session.step())
                  : config.model.from.empty() ? "fresh weights"
                                              : config.model.from));
  if (session.step() > 0 && !config.model.from.empty()) {
    Say("This resumes the run; model.from counts only in a new checkpoint.dir");
  }
  const bool is_one_length = session.architecture().task().kind == train::Task::Kind::kNextToken;
  const int64_t budget = session.loader().token_budget();
  Say(fmt::format("{} of {}{} in {}{}", Counted(session.loader().size(), session.loader().noun()),
                  is_one_length ? "" : "up to ", Counted(session.seq_len(), "token"),
                  config.data.path,
                  budget > 0 ? fmt::format(", in packs of up to {}", budget) : ""));
  Say(fmt::format("Layout {} on {}", train::DescribeLayout(session.strategy().topology().sizes()),
                  session.device().description()));
  Say(fmt::format("Rank 0 holds {} of weights, {} of gradients and {} of optimizer state",
                  FormatBytes(buckets.weight_bytes()), FormatBytes(buckets.grad_bytes()),
                  FormatBytes(session.optimizer().state_bytes())));
}

std::string Outcome(const train::Trainer& trainer, int64_t first_step, bool is_stopped) {
  const int64_t step = trainer.session().step();
  const train::Config::Train& plan = trainer.config().train;
  if (step > first_step) {
    return fmt::format("{} step {} of {}, saved as {}.{}",
                       step < plan.steps ? "Stopped at" : "Finished", step, plan.steps,
                       trainer.StepPath(step), step < plan.steps ? " Train again to resume." : "");
  }
  if (is_stopped) return fmt::format("Stopped before step {}.", step + 1);
  return fmt::format("The run is at step {} already. Raise train.{} to go on.", step,
                     step >= plan.steps ? "steps" : "stop_after");
}

int Run(const Options& options, const Context& context) {
  // Only SIGUSR1 is caught from the start. Until there is something to save, the other signals end
  // the process as usual.
  StopSignals& early = StopOn({SIGUSR1});
  train::Trainer trainer(train::ReadConfig(options.path, options.changes, context, "--set"),
                         context);
  const bool speaks = context.group().rank() == 0;
  announces_stop = speaks;
  has_launcher = context.communicator != nullptr;
  // SIGPIPE is caught too, since in a shell's pipeline the reader of the log may die of a Ctrl-C
  // before the step is saved.
  StopSignals& later = StopOn({SIGTERM, SIGINT, SIGPIPE});
  const auto should_stop = [&] { return early.Received() || later.Received(); };
  ProgressLines lines(trainer);
  if (speaks) {
    SayStart(trainer);
    trainer.AddCallback(lines);
  }
  const int64_t first_step = trainer.session().step();
  trainer.Fit(should_stop);
  if (lines.skipped() > 0) {
    context.Warn(fmt::format("{} of this job's {} changed nothing, as the gradient was not finite.",
                             lines.skipped(),
                             Counted(trainer.session().step() - first_step, "step")));
  }
  if (speaks) Say(Outcome(trainer, first_step, should_stop()));
  return kExitSuccess;
}

}  // namespace

Command TrainCommand() {
  const auto options = std::make_shared<Options>();
  return {
      .name = "train",
      .summary = "Train GPT-2, Llama, T5 or ESM-2, and resume on any layout",
      .examples =
          "  shardkeep train run.toml\n"
          "  mpirun -n 4 shardkeep train run.toml --set parallel.layout=tp=2,pp=2",
      .arguments = {{"CONFIG", "", "A TOML file; docs/training.md has its keys", &options->path},
                    {"--set", "KEY=VALUE", "Change one key; repeatable", &options->changes}},
      .is_collective = true,
      .handles_signals = true,
      .memory_advice = "Lower train.micro_batch, set model.recompute, or use more ranks.",
      .wording = KeyWording,
      .run = [options](const Context& context) { return Run(*options, context); }};
}

}  // namespace shardkeep
