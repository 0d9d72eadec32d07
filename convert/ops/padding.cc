#include "convert/ops/padding.h"

#include <set>
#include <utility>

#include "ckpt/base/error.h"
#include "convert/model/megatron/state.h"
#include "convert/model/quantization.h"
#include "convert/transform/derivation.h"

namespace shardkeep {

MeaningfulValues FindMeaningfulValues(const SourcePtr& source, const Context& context) {
  MeaningfulValues values{source};
  try {
    values.source = NameOptimizerBuckets(source, context);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported) throw;
    for (const TensorInfo& tensor : source->tensors()) {
      if (IsOptimizerBucket(tensor)) values.unnamed_buckets.push_back(tensor.name);
    }
  }
  const std::vector<TensorInfo>& tensors = values.source->tensors();
  for (const QuantizedWeight& weight : FindQuantizedWeights(tensors)) {
    if (weight.is_packed_in_floats) values.packed.push_back(tensors[weight.codes].name);
  }
  std::set<std::string> dropped(values.packed.begin(), values.packed.end());
  dropped.insert(values.unnamed_buckets.begin(), values.unnamed_buckets.end());
  if (dropped.empty()) return values;
  Derivation derivation(values.source);
  std::erase_if(derivation.tensors, [&](const Derivation::Tensor& tensor) {
    return dropped.contains(tensor.info.name);
  });
  values.source = std::move(derivation).Finish();
  return values;
}

}  // namespace shardkeep
