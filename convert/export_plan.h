#pragma once

#include <optional>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/plan/save_plan.h"
#include "convert/convert_options.h"
#include "convert/export.h"

namespace shardkeep {

// The files of `source`, which has the names that it is to be stored under, in any format but the
// native one. `plan` says how to cut it, and is needed for dcp alone. Takes out of `contents` what
// the format cannot hold, and says so.
std::vector<ExportFile> PlanExport(const SourcePtr& source, Format format, const SavePlan& plan,
                                   const ConvertOptions& options, Contents& contents,
                                   const Context& context);

}  // namespace shardkeep
