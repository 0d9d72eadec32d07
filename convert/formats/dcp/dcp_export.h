#pragma once

#include <set>
#include <string>
#include <vector>

#include "ckpt/plan/save_plan.h"
#include "convert/containers/export_file.h"

namespace shardkeep {

struct DcpExportOptions {
  std::string prefix;             // Of the files' names, such as "iter_0000100/".
  std::set<std::string> trusted;  // As in PickleOptions.
  // Further attributes of the metadata, such as Megatron's "mcore_data".
  Value::Entries attributes;
};

// Each piece of `plan`, which was made for `source`, becomes a chunk in the file of that number,
// and an alias gets a copy. Each object becomes an item, except the model's side files, which stay
// files. The source is borrowed.
std::vector<ExportFile> PlanDcpExport(const Source& source, const SavePlan& plan,
                                      const Context& context, const DcpExportOptions& options = {});

}  // namespace shardkeep
