// Separates a checkpoint's numbers from bytes that merely have a floating-point dtype, so that a
// search for NaN and inf gives no false alarms.
#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

struct MeaningfulValues {
  // The tensors that are worth searching. Megatron's optimizer buckets, whose padding is never
  // initialized, are replaced by the parameters in them. The tensors in `unnamed_buckets` and
  // `packed` are left out.
  SourcePtr source;
  // The buckets whose parameters could not be identified.
  std::vector<std::string> unnamed_buckets;
  std::vector<std::string> packed;  // The tensors that hold a quantized weight's packed integers.
};

// Returns a view of `source` in which every floating-point element is a real value, and the names
// of the tensors that had to be left out of it.
MeaningfulValues FindMeaningfulValues(const SourcePtr& source, const Context& context);

}  // namespace shardkeep
