#include "ckpt/prune.h"

#include <memory>

#include <fmt/core.h>

#include "apps/command.h"
#include "apps/output.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

struct Options {
  std::string run;
  std::string keep;
  std::optional<std::string> keep_every;
  PruneOptions prune;
};

int64_t ParsePositive(const char* flag, const std::string& text) {
  const int64_t value = ParseDecimal(Trimmed(text)).value_or(0);
  if (value >= 1) return value;
  Fail(ErrorKind::kInvalidArgument, "{} is {}. Give a whole number, at least 1.", flag,
       Quoted(text));
}

int Run(const Options& options, const Context& context) {
  const Retention retention{
      .keep_last = ParsePositive("--keep", options.keep),
      .keep_every = options.keep_every ? ParsePositive("--keep-every", *options.keep_every) : 0};
  const std::vector<PrunedStep> steps = Prune(options.run, retention, context, options.prune);
  if (context.group().rank() != 0) return kExitSuccess;

  const bool dry_run = options.prune.dry_run;
  Table table({"STEP", "ACTION", "WHY"}, {0});
  int64_t removed = 0;
  int64_t freed_bytes = 0;
  for (const PrunedStep& step : steps) {
    removed += step.removed ? 1 : 0;
    freed_bytes += step.freed_bytes;
    const char* action = step.removed ? "removed" : "kept";
    if (dry_run) action = step.removed ? "remove" : "keep";
    table.AddRow({std::to_string(step.step), action, step.reason});
  }
  PrintLine(fmt::format("{}: {} {} of {}, {}.", options.run, dry_run ? "would remove" : "removed",
                        removed, Counted(std::ssize(steps), "step"), FormatBytes(freed_bytes)));
  table.Print();
  return kExitSuccess;
}

}  // namespace

Command PruneCommand() {
  const auto options = std::make_shared<Options>();
  return {.name = "prune",
          .summary = "Remove the old steps of a run",
          .examples =
              "  shardkeep prune run/ --keep 3 --dry-run\n"
              "  shardkeep prune run/ --keep 2 --keep-every 10000 --verify\n\n"
              "It is safe beside a running job, and removes only files that Shardkeep wrote.",
          .arguments = {{"RUN", "", "A run directory", &options->run},
                        {"--keep", "N", "Keep the newest N complete steps", &options->keep},
                        {"--keep-every", "STEPS", "Also keep each step that is a multiple of this",
                         &options->keep_every},
                        {"--verify", "", "Check every byte of a step before it counts towards N",
                         &options->prune.verify},
                        {"--dry-run", "", "Only say what would happen", &options->prune.dry_run}},
          .is_collective = true,
          .run = [options](const Context& context) { return Run(*options, context); }};
}

}  // namespace shardkeep
