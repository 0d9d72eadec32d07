#pragma once

#include <optional>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/convert.h"

namespace shardkeep::megatron {

// `source` as a job with `layout` needs it: its optimizer state in a form that the job can load,
// the arguments true to what is stored, and every object there that a loader asks for.
SourcePtr StateForExport(SourcePtr source, const std::optional<Layout>& layout,
                         const Context& context);

}  // namespace shardkeep::megatron
