// Plans the files of a checkpoint that torch.distributed.checkpoint (DCP) loads.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "ckpt/plan/save_plan.h"
#include "convert/containers/export_file.h"

namespace shardkeep {

struct DcpExportOptions {
  std::string prefix;  // The text before each file's name, such as "iter_0000100/".
  // The classes that objects may name, as in PickleOptions::trusted.
  std::set<std::string> trusted;
  // Extra attributes for DCP's Metadata object, such as Megatron's "mcore_data".
  Value::Entries attributes;
};

// Returns the files of a DCP checkpoint of `source`, which must outlive the writing. Each piece of
// `plan`, which was made for `source`, becomes a chunk in the file that the plan assigns it to, and
// an alias gets its own copy. Each object becomes one of DCP's items, except that side files stay
// files.
std::vector<ExportFile> PlanDcpExport(const Source& source, const SavePlan& plan,
                                      const Context& context, const DcpExportOptions& options = {});

}  // namespace shardkeep
