#include "convert/formats/native/step_records.h"

#include <optional>

#include "ckpt/base/archive.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/io/path.h"
#include "ckpt/native/chosen_copies.h"
#include "ckpt/native/format/file_names.h"
#include "ckpt/native/format/step_metric.h"
#include "ckpt/native/native_source.h"
#include "ckpt/run/best_steps.h"
#include "ckpt/run/partial_steps.h"

namespace shardkeep {

Attributes CarriedStepRecords(const Source& source, const std::string& path,
                              const ConvertOptions& options) {
  const auto* native = dynamic_cast<const NativeSource*>(&WithEveryCopy(source));
  if (native == nullptr) return {};
  const Attributes& stored = native->manifest().extensions;
  Attributes carried;
  std::string part = StoredPart(stored);
  if (!options.include.empty() || !options.exclude.empty())
    part = Hex(Crc64(AsBytes(Encode(part, options.include, options.exclude))));
  StorePart(part, carried);

  const std::optional<int64_t> from = StoredStep(native->manifest());
  const std::optional<int64_t> to = ParseStepName(BaseName(PlainPath(path)));
  if (from && to && from != to) return carried;
  // A copy under any other name may still become a step with any number.
  if (from && to) carried[std::string(kStepExtension)] = std::to_string(*from);
  if (const std::optional<double> metric = StoredMetric(stored)) StoreMetric(*metric, carried);
  StoreRule(StoredRule(stored), carried);
  return carried;
}

}  // namespace shardkeep
