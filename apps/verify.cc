// `shardkeep verify` checks the checkpoints at a path, and prints what it has found.
#include <algorithm>
#include <memory>
#include <optional>
#include <span>

#include <fmt/core.h>

#include "apps/command.h"
#include "apps/json_output.h"
#include "apps/output.h"
#include "apps/tensor_table.h"
#include "ckpt/base/text.h"
#include "convert/check.h"

namespace shardkeep {
namespace {

struct VerifyFlags {
  std::string path;
  bool quick = false;
  bool all = false;
  bool finite = false;
  bool json = false;
};

JsonOutput NotCheckedToJson(const std::vector<NotChecked>& entries) {
  JsonOutput list = JsonOutput::array();
  for (const NotChecked& entry : entries)
    list.push_back({{"file", entry.file}, {"name", entry.name}, {"reason", entry.reason}});
  return list;
}

// Returns JSON that describes `own`, unless that is null, and lists the findings of all `outcomes`.
JsonOutput FindingsToJson(const std::string& path, const CheckOutcome* own,
                          std::span<const CheckOutcome> outcomes) {
  JsonOutput json = {{"path", path}, {"ok", std::ranges::all_of(outcomes, &CheckOutcome::ok)}};
  if (own != nullptr && own->contents) {
    json["format"] = own->contents->format;
    json["checked"] = DescribeDepth(own->report.depth);
    json["tensors"] = own->contents->tensors.size();
    if (own->contents->partiality) json["part"] = own->contents->partiality->reason;
  }
  json["damage"] = JsonOutput::array();
  for (const CheckOutcome& outcome : outcomes) {
    for (const auto& [file, name, message] : outcome.report.damage)
      json["damage"].push_back({{"file", file}, {"name", name}, {"message", message}});
    if (!outcome.non_finite) continue;
    if (!json.contains("non_finite")) json["non_finite"] = JsonOutput::array();
    for (const auto& [name, nans, infinities, first] : *outcome.non_finite) {
      JsonOutput& entry = json["non_finite"].emplace_back(
          JsonOutput{{"name", name}, {"nan", nans}, {"inf", infinities}, {"first", first}});
      if (&outcome != own) entry["file"] = outcome.path;
    }
  }
  return json;
}

JsonOutput ReportToJson(const CheckReport& report, bool all) {
  JsonOutput json = all ? JsonOutput{{"path", report.path}, {"ok", report.ok()}}
                        : FindingsToJson(report.path, report.own(), report.outcomes);
  json["not_checked"] = NotCheckedToJson(report.AllNotChecked());
  JsonOutput& list = json[all ? "steps" : "others"] = JsonOutput::array();
  for (const CheckOutcome& outcome : report.outcomes) {
    if (all || &outcome != report.own())
      list.push_back(FindingsToJson(outcome.path, &outcome, {&outcome, 1}));
  }
  return json;
}

// Prints `verdict`, and names what was not checked. A reason that is a whole message names its file
// itself, so it gets a line of its own before the verdict.
void PrintWithNotChecked(std::string verdict, const std::vector<NotChecked>& entries) {
  std::vector<std::pair<std::string, std::string>> listed;
  size_t messages = 0;
  for (const NotChecked& entry : entries) {
    if (!entry.is_whole_message) {
      listed.emplace_back(entry.name.empty() ? entry.file : entry.name, entry.reason);
    } else if (++messages <= kMaxListedNames) {
      PrintLine("Not checked: " + entry.reason);
    } else {
      listed.emplace_back(entry.file, "Shardkeep cannot open it; --json says why");
    }
  }
  if (!listed.empty()) verdict += fmt::format(" Not checked: {}.", ListByReason(listed));
  PrintLine(verdict);
}

void PrintNonFinite(const std::string& path, const std::vector<NonFinite>& found) {
  for (const auto& [name, nans, infinities, first] : found) {
    PrintLine(fmt::format("tensor {} holds {} NaN and {} inf, the first at {}.", Quoted(name), nans,
                          infinities, FormatShape(first)));
  }
  PrintLine(fmt::format("{}: NOT FINITE in {}.", path, Counted(std::ssize(found), "tensor")));
}

// Prints the findings and the verdict for one checkpoint. If it is sound, what was not checked is
// named too, including `passed_over`.
void PrintOutcome(const CheckOutcome& outcome, std::vector<NotChecked> passed_over = {}) {
  const VerifyReport& report = outcome.report;
  for (const Damage& damage : report.damage) PrintLine(damage.message);
  if (!report.ok()) {
    PrintLine(fmt::format("{}: DAMAGED in {}.", Printable(outcome.path),
                          Counted(std::ssize(report.damage), "place")));
    return;
  }
  if (!outcome.ok()) {
    PrintNonFinite(Printable(outcome.path), outcome.non_finite.value());
    return;
  }
  const Contents& contents = outcome.contents.value();
  std::string line = fmt::format("{}: OK. {}. Checked {}", Printable(outcome.path),
                                 Summarize(contents), DescribeDepth(report.depth));
  if (report.depth == VerifyDepth::kStructure && !outcome.without_checksums.empty())
    line += ": " + outcome.without_checksums;
  line += outcome.non_finite ? ". No tensor holds NaN or inf." : ".";
  if (contents.partiality)
    line += fmt::format(" This is only a part of a checkpoint: {}.", contents.partiality->reason);
  passed_over.insert(passed_over.end(), outcome.not_checked.begin(), outcome.not_checked.end());
  PrintWithNotChecked(std::move(line), passed_over);
}

void PrintVerdict(const CheckReport& report) {
  const auto failed = std::ranges::count(report.outcomes, false, &CheckOutcome::ok);
  const std::string checkpoints = Counted(std::ssize(report.outcomes), "checkpoint");
  PrintWithNotChecked(
      fmt::format("{}: {}", Printable(report.path),
                  failed == 0 ? fmt::format("OK. Checked {}.", checkpoints)
                              : fmt::format("FAILED for {} of {}.", failed, checkpoints)),
      report.passed_over);
}

void PrintReport(const CheckReport& report) {
  if (report.outcomes.size() == 1 && report.own() != nullptr) {
    PrintOutcome(*report.own(), report.passed_over);
    return;
  }
  // After a failure, a line that calls the directory's own checkpoint OK would mislead.
  for (const CheckOutcome& outcome : report.outcomes) {
    if (report.ok() || !outcome.ok()) PrintOutcome(outcome);
  }
  PrintVerdict(report);
}

int Run(const VerifyFlags& flags, const Context& context) {
  const bool is_root = context.group().rank() == 0;
  CheckOptions options{.quick = flags.quick, .finite = flags.finite, .all_steps = flags.all};
  if (is_root && flags.all && !flags.json)
    options.on_outcome = [](const CheckOutcome& outcome) { PrintOutcome(outcome); };
  const CheckReport report = CheckPath(flags.path, options, context);
  if (is_root && flags.json) {
    PrintJson(ReportToJson(report, flags.all));
  } else if (is_root && !flags.all) {
    PrintReport(report);
  } else if (is_root && (report.outcomes.size() > 1 || !report.passed_over.empty())) {
    PrintVerdict(report);
  }
  return report.ok() ? kExitSuccess : kExitNo;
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
