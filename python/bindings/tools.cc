#include "python/bindings/tools.h"

#include "ckpt/stream/budget.h"
#include "convert/check.h"
#include "convert/convert.h"
#include "convert/open_source.h"
#include "convert/ops/compare_paths.h"
#include "convert/ops/compare_weights.h"
#include "convert/option_text.h"
#include "python/bindings/calls.h"
#include "python/bindings/opened.h"

namespace shardkeep::python {
namespace {

using Names = std::vector<std::string>;

nb::tuple VerifyPath(const Session& session, const nb::bytes& path, bool quick, bool finite,
                     bool all_steps) {
  CheckReport report;
  Released([&, where = FromBytes(path)] {
    report = CheckPath(where, {.quick = quick, .finite = finite, .all_steps = all_steps},
                       session.context());
  });
  const CheckOutcome* own = report.own();
  nb::list damage;
  nb::list non_finite;
  nb::list others;
  for (const CheckOutcome& outcome : report.outcomes) {
    if (&outcome != own) others.append(ToText(outcome.path));
    for (const auto& [file, name, message] : outcome.report.damage)
      damage.append(nb::make_tuple(ToText(file), name, ToText(message)));
    const std::string prefix = &outcome == own ? "" : outcome.path + ":";
    for (const NonFinite& found : outcome.non_finite.value_or(std::vector<NonFinite>()))
      non_finite.append(
          nb::make_tuple(ToText(prefix + found.tensor), found.nans, found.infinities));
  }
  nb::list not_checked;
  for (const NotChecked& each : report.AllNotChecked())
    not_checked.append(nb::make_tuple(ToText(each.file), ToText(each.name), ToText(each.reason)));
  const char* checked = own == nullptr ? "each checkpoint in it" : "nothing";
  if (own != nullptr && own->contents) checked = DescribeDepth(own->report.depth);
  return nb::make_tuple(ToText(report.path), checked, damage, non_finite, not_checked, others);
}

nb::tuple DiffPaths(const Session& session, const nb::bytes& a, const nb::bytes& b, bool quick,
                    std::optional<std::pair<double, double>> tolerance, const Names& include,
                    const Names& exclude, const nb::bytes& rules, bool weights) {
  DiffOptions options{.quick = quick};
  if (tolerance) options.tolerance = {tolerance->first, tolerance->second};
  PathComparison comparison;
  Released([&, path_a = FromBytes(a), path_b = FromBytes(b), rules_path = FromBytes(rules)] {
    comparison = (weights ? CompareWeights : ComparePaths)(path_a, path_b,
                                                           {.include = include, .exclude = exclude},
                                                           session.context(), options, rules_path);
  });
  const DiffReport& report = comparison.report;
  nb::list not_compared;
  for (const auto& [name, reason] : report.not_compared)
    not_compared.append(nb::make_tuple(ToText(name), ToText(reason)));
  nb::list differences;
  for (const Difference& each : report.differences) {
    differences.append(nb::make_tuple(ToText(each.name), DifferenceKindName(each.kind),
                                      ToText(each.detail), each.count, each.max_difference));
  }
  for (const std::string& note : report.notes) LogNote({.message = note});
  return nb::make_tuple(differences, report.tensors_compared, report.objects_compared, not_compared,
                        ToText(comparison.a), ToText(comparison.b));
}

nb::tuple ConvertPath(const Session& session, const nb::bytes& source, const nb::bytes& target,
                      const nb::dict& given) {
  const ConvertOptions options = ToConvertOptions(given);
  ConvertReport report;
  Released([&, from = FromBytes(source), to = FromBytes(target)] {
    report = Convert(OpenSource(from, session.context()), to, session.context(), options);
  });
  if (!report.unchecked.empty()) LogNote({.message = report.unchecked});
  return nb::make_tuple(std::string(FormatName(report.format)), report.contents.tensors.size(),
                        report.contents.objects.size(), report.contents.TensorBytes());
}

}  // namespace

ConvertOptions ToConvertOptions(const nb::dict& given) {
  const auto text = [&](const char* key) {
    return nb::cast<std::optional<std::string>>(given[key]);
  };
  ConvertOptions options{.include = nb::cast<Names>(given["include"]),
                         .exclude = nb::cast<Names>(given["exclude"]),
                         .renames = PrefixChanges(nb::cast<Renames>(given["rename"])),
                         .rules_path = FromBytes(nb::bytes(given["rules"])),
                         .config_path = FromBytes(nb::bytes(given["config"])),
                         .overwrite = nb::cast<bool>(given["overwrite"]),
                         .dry_run = nb::cast<bool>(given["dry_run"]),
                         .master_weights = nb::cast<bool>(given["master_weights"]),
                         .keep_dtype = nb::cast<Names>(given["keep_dtype"]),
                         .allow_incomplete = nb::cast<bool>(given["allow_incomplete"]),
                         .take_first = nb::cast<Names>(given["take_first"])};
  if (const auto format = text("to")) options.format = ParseFormat(*format);
  if (const auto layout = text("layout")) options.layout = ParseLayout(*layout);
  if (const auto names = text("names")) options.naming = ParseNaming(*names, "names");
  if (const auto dtype = text("dtype")) options.dtype = ParseTargetDType(*dtype, "dtype");
  if (const auto size = text("max_memory"))
    options.max_memory_bytes = ParseSize(*size, "max_memory");
  if (const auto size = text("max_shard_size")) {
    options.max_shard_bytes = ParseSize(*size, "max_shard_size");
  }
  // The limit is on top of what the process holds already, which may be any amount.
  options.max_memory_bytes += ResidentBytes();
  return options;
}

void BindTools(nb::module_& module) {
  using namespace nb::literals;
  module.def("verify", VerifyPath);
  module.def("diff", DiffPaths, "session"_a, "a"_a, "b"_a, "quick"_a, "tolerance"_a.none(),
             "include"_a, "exclude"_a, "rules"_a, "weights"_a);
  module.def("convert", ConvertPath);
}

}  // namespace shardkeep::python
