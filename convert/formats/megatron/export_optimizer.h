#pragma once

#include "ckpt/context.h"
#include "convert/model/megatron/arguments.h"

namespace shardkeep::megatron {

// `source` with its optimizer state in a form that today's Megatron loads into a job of `sizes`.
SourcePtr OptimizerForExport(SourcePtr source, const Parallelism& sizes, const Context& context);

}  // namespace shardkeep::megatron
