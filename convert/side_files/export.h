// Writes a model's side files into the checkpoint of a training framework.
#pragma once

#include <string>
#include <vector>

#include "convert/containers/export_file.h"

namespace shardkeep {

// Returns the side files of `source` as files of a DCP, Megatron or DeepSpeed checkpoint, with
// `prefix` before their names. `source` must outlive the writing of the files.
std::vector<ExportFile> ExportedSideFiles(const Source& source, const std::string& prefix = "");

}  // namespace shardkeep
