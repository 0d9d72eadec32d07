#include <memory>

#include <fmt/core.h>

#include "apps/command.h"
#include "apps/json_output.h"
#include "apps/output.h"
#include "ckpt/base/text.h"
#include "convert/compare.h"
#include "convert/open_source.h"

namespace shardkeep {
namespace {

struct DiffFlags {
  std::string a;
  std::string b;
  bool quick = false;
  std::optional<double> atol;
  std::optional<double> rtol;
  Selection selection;
  std::optional<std::string> rules;
  bool json = false;
};

void PrintAsJson(const DiffReport& report) {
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
             {"tensors_compared", report.tensors_compared},
             {"objects_compared", report.objects_compared},
             {"differences", list},
             {"notes", report.notes}});
}

void PrintAsText(const DiffReport& report, const DiffFlags& options) {
  const char* measure = options.quick ? "by digest" : "bit for bit";
  if (options.atol || options.rtol) measure = "with a tolerance";
  PrintLine(
      fmt::format("{} {} ({}) and {}{} {}.",
                  report.equal() ? "Equal: compared"
                                 : Counted(std::ssize(report.differences), "difference") + " among",
                  Counted(report.tensors_compared, "tensor"), FormatBytes(report.bytes_compared),
                  Counted(report.objects_compared, "object"),
                  report.equal() ? "," : " that were compared", measure));
  Table table({"NAME", "DIFFERENCE"});
  for (const Difference& difference : report.differences)
    table.AddRow({difference.name, difference.detail});
  table.Print();
}

int Run(const DiffFlags& options, const Context& context) {
  DiffOptions how{.quick = options.quick};
  if (options.atol || options.rtol)
    how.tolerance = {options.atol.value_or(0), options.rtol.value_or(0)};
  const SourcePtr a = OpenSource(options.a, context);
  const SourcePtr b = OpenSource(options.b, context);
  const DiffReport report =
      Compare(a, b, options.selection, context, how, options.rules.value_or(""));
  for (const std::string& note : report.notes) context.Note(note);
  options.json ? PrintAsJson(report) : PrintAsText(report, options);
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
          "  shardkeep diff f32/ bf16/ --rtol 4e-3\n"
          "  shardkeep diff run/step-00001000 run/step-00002000 --quick --include 'model.*'\n\n"
          "The exit status is 1 if they differ.",
      .arguments =
          {{"A", "", "A checkpoint in any supported format", &options->a},
           {"B", "", "Another", &options->b},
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
