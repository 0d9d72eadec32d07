#include <exception>
#include <memory>
#include <optional>

#include <fmt/core.h>

#include "apps/command.h"
#include "apps/json_output.h"
#include "apps/output.h"
#include "apps/tensor_table.h"
#include "ckpt/base/error.h"
#include "ckpt/base/text.h"
#include "ckpt/io/path.h"
#include "convert/check.h"
#include "convert/open_source.h"

namespace shardkeep {
namespace {

struct VerifyFlags {
  std::string path;
  bool quick = false;
  bool all = false;
  bool finite = false;
  bool json = false;
};

JsonOutput ToJson(const CheckOutcome& outcome) {
  JsonOutput json = {{"path", outcome.path}, {"ok", outcome.ok()}};
  if (outcome.source) {
    json["format"] = outcome.source->contents().format;
    json["checked"] = DescribeDepth(outcome.report.depth);
    json["tensors"] = outcome.source->tensors().size();
  }
  JsonOutput& list = json["damage"] = JsonOutput::array();
  for (const Damage& damage : outcome.report.damage) {
    list.push_back({{"file", damage.file}, {"name", damage.name}, {"message", damage.message}});
  }
  if (!outcome.non_finite) return json;
  JsonOutput& tensors = json["non_finite"] = JsonOutput::array();
  for (const auto& [name, nans, infinities, first] : *outcome.non_finite) {
    tensors.push_back({{"name", name}, {"nan", nans}, {"inf", infinities}, {"first", first}});
  }
  return json;
}

void PrintNonFinite(const std::string& path, const std::vector<NonFinite>& found) {
  for (const auto& [name, nans, infinities, first] : found) {
    PrintLine(fmt::format("tensor {} holds {} NaN and {} inf, the first at {}.", Quoted(name), nans,
                          infinities, FormatShape(first)));
  }
  PrintLine(fmt::format("{}: NOT FINITE in {}.", path, Counted(std::ssize(found), "tensor")));
}

void Print(const CheckOutcome& outcome, bool quick) {
  const VerifyReport& report = outcome.report;
  for (const Damage& damage : report.damage) PrintLine(damage.message);
  if (!report.ok()) {
    PrintLine(fmt::format("{}: DAMAGED in {}.", outcome.path,
                          Counted(std::ssize(report.damage), "place")));
    return;
  }
  if (!outcome.ok()) {
    PrintNonFinite(outcome.path, *outcome.non_finite);
    return;
  }
  const Contents& contents = outcome.source->contents();
  std::string reason;
  if (report.depth == VerifyDepth::kStructure && !contents.integrity) {
    reason = fmt::format(": the {} format has no checksums", contents.format);
  } else if (report.depth == VerifyDepth::kStructure && !quick) {
    reason = ": it was saved with no checksums";
  }
  PrintLine(fmt::format("{}: OK. {}. Checked {}{}.{}", outcome.path, Summarize(contents),
                        DescribeDepth(report.depth), reason,
                        outcome.non_finite ? " No tensor holds NaN or inf." : ""));
}

// Collective. Whether `error` means that a step has no checkpoint, as when a running job has pruned
// it since it was listed. A link to nowhere does not count: its target may be a lost disk.
bool IsAbsent(const Error& error, const std::string& step, const Context& context) {
  if (error.kind() != ErrorKind::kNotFound) return error.kind() == ErrorKind::kReplaced;
  FileSystem& fs = context.fs();
  const auto look = [&] { return fs.StatLink(step) && !fs.Stat(step) ? "dangling" : ""; };
  return context.group().OnRoot(look).empty();
}

int Run(const VerifyFlags& options, const Context& context) {
  const bool speaks = context.group().rank() == 0;
  bool ok = true;
  JsonOutput steps = JsonOutput::array();
  const auto check = [&](const std::string& path) {
    const CheckOutcome outcome =
        CheckPath(path, {.quick = options.quick, .finite = options.finite}, context);
    ok = ok && outcome.ok();
    steps.push_back(ToJson(outcome));
    if (speaks && !options.json) Print(outcome, options.quick);
  };

  std::exception_ptr failure;
  for (const std::string& step :
       options.all ? ListCheckpoints(options.path, context) : std::vector<std::string>()) {
    try {
      check(step);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kTimeout || error.kind() == ErrorKind::kCancelled) throw;
      if (IsAbsent(error, step, context)) {
        context.Note(
            fmt::format("passed over {}: it holds no checkpoint, or another process has just "
                        "removed or replaced it.",
                        step));
      } else if (failure) {
        context.Note(error.what());
      } else {
        failure = std::current_exception();
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
  if (steps.empty()) check(options.path);
  if (speaks && options.json) {
    PrintJson(options.all ? JsonOutput{{"path", options.path}, {"ok", ok}, {"steps", steps}}
                          : steps[0]);
  }
  return ok ? kExitSuccess : kExitNo;
}

}  // namespace

Command VerifyCommand() {
  const auto options = std::make_shared<VerifyFlags>();
  return {.name = "verify",
          .summary = "Read a checkpoint from the disk and check every byte",
          .examples =
              "  shardkeep verify run/step-00001000\n"
              "  shardkeep verify run/ --all --quick\n"
              "  mpirun -n 8 shardkeep verify run/\n\n"
              "The exit status is 1 if there is damage, or if --finite finds something.",
          .arguments = {{"PATH", "", "A checkpoint in any supported format", &options->path},
                        {"--quick", "", "Check only the manifest, the sizes and the indexes",
                         &options->quick},
                        {"--all", "", "Check every step of a run directory", &options->all},
                        {"--finite", "", "Also name the tensors that hold NaN or inf",
                         &options->finite},
                        {"--json", "", "Print JSON", &options->json}},
          .is_collective = true,
          .run = [options](const Context& context) { return Run(*options, context); }};
}

}  // namespace shardkeep
