// Lays out the files of a checkpoint that Megatron loads.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/containers/export_file.h"
#include "convert/convert.h"

namespace shardkeep {

struct MegatronExport {
  // The tensors and objects that the files hold, with the arguments as they are written.
  SourcePtr state;
  std::vector<ExportFile> files;
};

// Returns the files of a run with one torch_dist iteration that holds `source`, which must have
// Megatron's names. `layout` gives the parallel sizes of the job that will load it, and defaults to
// those in the source's arguments. The files keep what they need of `source` alive.
MegatronExport PlanMegatronExport(const SourcePtr& source, const std::optional<Layout>& layout,
                                  const Context& context);

}  // namespace shardkeep
