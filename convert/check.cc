#include "convert/check.h"

#include "ckpt/base/error.h"
#include "convert/open_source.h"
#include "convert/padding.h"

namespace shardkeep {

CheckOutcome CheckPath(const std::string& path, const CheckOptions& options,
                       const Context& context) {
  CheckOutcome outcome{path};
  try {
    outcome.source = OpenSource(path, context);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    outcome.report.damage.push_back({path, "", error.what()});
    return outcome;
  }
  outcome.path = outcome.source->path();
  outcome.report = Verify(*outcome.source, context, {.quick = options.quick});
  if (!options.finite || !outcome.report.ok()) return outcome;
  try {
    SourcePtr values;
    context.group().OnAll([&] { values = WithoutPadding(outcome.source, context); });
    outcome.non_finite = FindNonFinite(*values, context);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    outcome.report.damage.push_back({outcome.path, "", error.what()});
  }
  return outcome;
}

const char* DescribeDepth(VerifyDepth depth) {
  if (depth == VerifyDepth::kChecksums) return "every byte and every digest";
  if (depth == VerifyDepth::kRecords) return "structure and the CRC-32 of every record";
  if (depth == VerifyDepth::kSomeRecords)
    return "structure and CRC-32s, which only some records have";
  return depth == VerifyDepth::kIndexes ? "manifest, sizes and indexes" : "structure only";
}

}  // namespace shardkeep
