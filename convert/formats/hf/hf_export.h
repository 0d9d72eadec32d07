#pragma once

#include <cstdint>

#include "ckpt/context.h"
#include "convert/containers/export_file.h"
#include "convert/side_files/names.h"

namespace shardkeep {

// Returns the tensors of each file of weights. PlanHfExport lists those files first, in this order.
std::vector<std::vector<size_t>> DivideIntoShards(const Source& source, int64_t max_shard_bytes);

// Lays out a Hugging Face directory: the tensors under their present names, in files of at most
// `max_shard_bytes` unless one tensor is larger, with an index if there are several; and the
// model's side files. Throws Error (kInvalidArgument) if there is no configuration.
std::vector<ExportFile> PlanHfExport(const Source& source, int64_t max_shard_bytes);

}  // namespace shardkeep
