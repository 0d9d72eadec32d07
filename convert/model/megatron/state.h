// Recognizes and names the parts of a training state from Megatron, whichever format it is stored
// in now.
#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// The objects that hold the settings of Megatron-Bridge and of NeMo 2, which store no arguments.
inline constexpr const char* kBridgeSettingsObject = "files/run_config.yaml";
inline constexpr const char* kNemoSettingsObject = "files/context/model.yaml";

// Returns whether `tensor` is a flat bucket of Megatron's distributed optimizer. A bucket's padding
// is not initialised.
bool IsOptimizerBucket(const TensorInfo& tensor);

// Returns `source` with the optimizer's buckets replaced by tensors named
// optimizer.state.{param,exp_avg,exp_avg_sq}.<weight>. The names are proved by comparing the master
// weights with the weights. A source without buckets is returned as it is. Throws Error
// (kUnsupported), with the reason, if the names cannot be proved. This call compares only samples,
// so a read of the master weights may throw the same.
SourcePtr NameOptimizerBuckets(SourcePtr source, const Context& context);

}  // namespace shardkeep
