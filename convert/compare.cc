#include "convert/compare.h"

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/hf/config.h"
#include "convert/translate/steps.h"

namespace shardkeep {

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
  return Diff(*x, *y, context, options);
}

}  // namespace shardkeep
