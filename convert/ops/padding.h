// Separates a checkpoint's numbers from bytes that only have a floating-point dtype.
#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

struct MeaningfulValues {
  // Megatron's optimizer buckets, whose padding was never initialised, have given way to the
  // parameters in them. The tensors that are named below are left out.
  SourcePtr source;
  std::vector<std::string> unnamed_buckets;  // The parameters in these could not be named.
  std::vector<std::string> packed;           // These hold a quantized weight's packed integers.
};

MeaningfulValues FindMeaningfulValues(const SourcePtr& source, const Context& context);

}  // namespace shardkeep
