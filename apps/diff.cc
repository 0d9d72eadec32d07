// `shardkeep diff` compares two checkpoints.
#include <memory>

#include <fmt/core.h>

#include "apps/command.h"
#include "apps/json_output.h"
#include "apps/output.h"
#include "apps/tensor_table.h"
#include "ckpt/base/text.h"
#include "convert/ops/compare_paths.h"
#include "convert/ops/compare_weights.h"

namespace shardkeep {
namespace {

struct DiffFlags {
  std::string a;
  std::string b;
  bool weights = false;
  bool quick = false;
  std::optional<double> atol;
  std::optional<double> rtol;
  Selection selection;
  std::optional<std::string> rules;
  bool json = false;
};

void PrintAsJson(const PathComparison& comparison) {
  const DiffReport& report = comparison.report;
  JsonOutput not_compared = JsonOutput::array();
  for (const auto& [name, reason] : report.not_compared)
    not_compared.push_back({{"name", name}, {"reason", reason}});
  JsonOutput list = JsonOutput::array();
  for (const Difference& difference : report.differences) {
    list.push_back({{"name", difference.name},
                    {"type", difference.is_object ? "object" : "tensor"},
                    {"kind", DifferenceKindName(difference.kind)},
                    {"detail", difference.detail}});
    if (difference.count == 0) continue;
    list.back()["count"] = difference.count;
    list.back()["max_difference"] = NumberToJson(difference.max_difference);
  }
  PrintJson({{"equal", report.equal()},
             {"a", comparison.a},
             {"b", comparison.b},
             {"tensors_compared", report.tensors_compared},
             {"objects_compared", report.objects_compared},
             {"others_compared", comparison.others_compared},
             {"differences", list},
             {"not_compared", not_compared},
             {"notes", report.notes}});
}

// Returns the sentences that follow the verdict, each after a space.
std::string DescribeScope(const PathComparison& comparison, const DiffFlags& options) {
  std::string text;
  if (comparison.a != options.a) text += fmt::format(" A is {}.", Quoted(comparison.a));
  if (comparison.b != options.b) text += fmt::format(" B is {}.", Quoted(comparison.b));
  if (comparison.others_compared > 0) {
    text += fmt::format(" Also compared {} that both directories hold.",
                        Counted(comparison.others_compared, "checkpoint"));
  }
  std::vector<std::pair<std::string, std::string>> left;
  left.reserve(comparison.report.not_compared.size());
  for (const auto& [name, reason] : comparison.report.not_compared) left.emplace_back(name, reason);
  return left.empty() ? text : fmt::format("{} Not compared: {}.", text, ListByReason(left));
}

void PrintAsText(const PathComparison& comparison, const DiffFlags& options) {
  const DiffReport& report = comparison.report;
  const char* measure = options.quick ? "by digest" : "bit for bit";
  if (options.atol || options.rtol) measure = "with a tolerance";
  PrintLine(fmt::format(
      "{} {} ({}) and {}{} {}.{}",
      report.equal() ? "Equal: compared"
                     : Counted(std::ssize(report.differences), "difference") + " among",
      Counted(report.tensors_compared, "tensor"), FormatBytes(report.bytes_compared),
      Counted(report.objects_compared, "object"), report.equal() ? "," : " that were compared",
      measure, DescribeScope(comparison, options)));
  Table table({"NAME", "DIFFERENCE"});
  for (const Difference& difference : report.differences)
    table.AddRow({difference.name, difference.detail});
  table.Print();
}

int Run(const DiffFlags& options, const Context& context) {
  DiffOptions how{.quick = options.quick};
  if (options.atol || options.rtol)
    how.tolerance = {options.atol.value_or(0), options.rtol.value_or(0)};
  const PathComparison comparison = (options.weights ? CompareWeights : ComparePaths)(
      options.a, options.b, options.selection, context, how, options.rules.value_or(""));
  const DiffReport& report = comparison.report;
  for (const std::string& note : report.notes) context.Note(note);
  options.json ? PrintAsJson(comparison) : PrintAsText(comparison, options);
  return report.equal() ? kExitSuccess : kExitNo;
}

}  // namespace

Command DiffCommand() {
  const auto options = std::make_shared<DiffFlags>();
  return {
      .name = "diff",
      .summary = "Compare two checkpoints, whatever their formats and layouts",
      .examples =
          "  shardkeep diff gpt2/ exported/\n"
          "  shardkeep diff last.ckpt exported/ --weights\n"
          "  shardkeep diff f32/ bf16/ --rtol 4e-3\n"
          "  shardkeep diff run/step-00001000 run/step-00002000 --quick --include 'model.*'\n\n"
          "The exit status is 1 if they differ.",
      .arguments =
          {{"A", "", "A checkpoint in any supported format", &options->a},
           {"B", "", "Another", &options->b},
           {"--weights", "", "Compare only the two models' weights, through wrappers and ties",
            &options->weights},
           {"--quick", "", "Compare digests, not bytes", &options->quick},
           {"--atol", "X", "Accept values with |a - b| <= atol + rtol * |b|", &options->atol},
           {"--rtol", "X", "See --atol; either one compares across float dtypes", &options->rtol},
           {"--include", "GLOB", "Compare only these names", &options->selection.include},
           {"--exclude", "GLOB", "Leave these names out", &options->selection.exclude},
           {"--rules", "FILE", "Translate Megatron's names by this rule file", &options->rules},
           {"--json", "", "Print JSON", &options->json}},
      .run = [options](const Context& context) { return Run(*options, context); }};
}

}  // namespace shardkeep
