// Lays out the files of a checkpoint that Megatron loads.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/containers/export_file.h"
#include "convert/convert.h"

namespace shardkeep {

struct MegatronExport {
  SourcePtr state;  // What the files hold, with the arguments as they are written.
  std::vector<ExportFile> files;
};

// The source must have Megatron's names. The files keep what they need of it alive.
MegatronExport PlanMegatronExport(const SourcePtr& source, const std::optional<Layout>& layout,
                                  const Context& context);

}  // namespace shardkeep
