// What a training state from Megatron holds, whichever format it is stored in now.
#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// The objects that hold the settings of Megatron-Bridge and of NeMo 2, which store no arguments.
inline constexpr const char* kBridgeSettingsObject = "files/run_config.yaml";
inline constexpr const char* kNemoSettingsObject = "files/context/model.yaml";

// Whether this is a flat buffer of the distributed optimizer, which has uninitialised padding.
bool IsOptimizerBucket(const TensorInfo& tensor);

// Replaces such buffers by optimizer.state.{param,exp_avg,exp_avg_sq}.<weight>, and proves the
// names against the weights. A source without buffers is returned as it is. Throws Error
// (kUnsupported), with the reason, if the names cannot be proved.
SourcePtr NameOptimizerBuckets(SourcePtr source, const Context& context);

}  // namespace shardkeep
