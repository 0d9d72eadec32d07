#include "convert/padding.h"

#include <utility>

#include <fmt/core.h>

#include "ckpt/base/error.h"
#include "convert/megatron/megatron.h"
#include "convert/transform/derivation.h"

namespace shardkeep {

SourcePtr WithoutPadding(const SourcePtr& source, const Context& context) {
  try {
    return NameOptimizerBuckets(source, context);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported) throw;
    context.Note(
        fmt::format("warning: the optimizer's buckets are passed over, as their values cannot be "
                    "told from their padding. {}",
                    error.what()));
  }
  Derivation derivation(source);
  std::erase_if(derivation.tensors,
                [](const Derivation::Tensor& tensor) { return IsOptimizerBucket(tensor.info); });
  return std::move(derivation).Finish();
}

}  // namespace shardkeep
