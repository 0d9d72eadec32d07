// Plans the files of a model's directory that Hugging Face's transformers loads.
#pragma once

#include <cstdint>

#include "ckpt/context.h"
#include "convert/containers/export_file.h"
#include "convert/side_files/names.h"

namespace shardkeep {

// Returns the indices of the tensors in each file of weights. PlanHfExport lists those files first,
// in this order.
std::vector<std::vector<size_t>> DivideIntoShards(const Source& source, int64_t max_shard_bytes);

// Returns the files of a Hugging Face directory for `source`, which must outlive the writing. The
// tensors keep their names, and a file holds at most `max_shard_bytes` of them unless one tensor is
// larger. An index follows if there are several files, and then the side files. Throws Error
// (kInvalidArgument) if there is no configuration.
std::vector<ExportFile> PlanHfExport(const Source& source, int64_t max_shard_bytes);

}  // namespace shardkeep
