#include "convert/compare.h"

#include <set>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/model/config.h"
#include "convert/transform/name_search.h"
#include "convert/translate/steps.h"

namespace shardkeep {
namespace {

// Adds to `names` the selected objects of `original` that `comparable` lacks, because a translation
// keeps only the tensors.
void AddDroppedObjects(const SourcePtr& original, const Source& comparable,
                       const Selection& selection, std::set<std::string>& names) {
  const SourcePtr selected = Filter(original, selection);
  for (const ObjectInfo& object : selected->objects()) {
    if (!comparable.FindObject(object.name)) names.insert(object.name);
  }
}

// Adds to `keys` those of `here` that are missing or different in `there`. Keys that only describe
// the file are skipped, since converters add and drop them freely.
void AddDifferingMetadata(const Attributes& here, const Attributes& there,
                          std::set<std::string>& keys) {
  for (const auto& [key, text] : here) {
    if (key == "format" || key.starts_with("shardkeep.") || key.starts_with("deepspeed.")) continue;
    if (const auto other = there.find(key); other == there.end() || other->second != text)
      keys.insert(key);
  }
}

}  // namespace

DiffReport Compare(const SourcePtr& a, const SourcePtr& b, const Selection& selection,
                   const Context& context, DiffOptions options, const std::string& rules_path) {
  const auto [comparable_a, comparable_b] = UnderCommonNames(a, b, rules_path, context);
  const SourcePtr x = Filter(comparable_a, selection);
  const SourcePtr y = Filter(comparable_b, selection);
  const auto is_empty = [](const Source& source) {
    return source.tensors().empty() && source.objects().empty();
  };
  if (!selection.empty() && is_empty(*x) && is_empty(*y)) {
    Fail(ErrorKind::kInvalidArgument,
         "{}, {}: nothing is left to compare by the patterns {}. 'shardkeep inspect' lists the "
         "names.",
         a->path(), b->path(),
         QuotedList(selection.include.empty() ? selection.exclude : selection.include));
  }
  for (const std::string& pattern : selection.include) {
    if (!HasMatch(*comparable_a, pattern) && !HasMatch(*comparable_b, pattern))
      context.Note("no name matches " + Quoted(pattern));
  }
  const bool allow_cast = options.tolerance.has_value();
  options.objects_equivalent = [allow_cast](const std::string& name, const Value& p,
                                            const Value& q) {
    return name == kConfigObject && p.kind() == Value::Kind::kBytes && q.kind() == p.kind() &&
           ConfigsAreEquivalent(p.AsBytes(), q.AsBytes(), allow_cast);
  };
  DiffReport report = Diff(*x, *y, context, options);
  std::set<std::string> dropped;
  AddDroppedObjects(a, *comparable_a, selection, dropped);
  AddDroppedObjects(b, *comparable_b, selection, dropped);
  for (const std::string& name : dropped)
    report.not_compared.push_back({name, "only tensors are translated from Megatron's names"});
  std::set<std::string> keys;
  AddDifferingMetadata(a->contents().metadata, b->contents().metadata, keys);
  AddDifferingMetadata(b->contents().metadata, a->contents().metadata, keys);
  for (const std::string& key : keys)
    report.not_compared.push_back({"metadata " + key, "it differs, but metadata does not count"});
  return report;
}

}  // namespace shardkeep
