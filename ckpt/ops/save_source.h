#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/plan/save_plan.h"
#include "ckpt/save.h"

namespace shardkeep {

// Collective. Writes `source` as a native checkpoint, with the guarantees of Save, in the cuts that
// `plan` gives its tensors. The plan's ranks need not exist: its files are divided among those that
// do, and each reads the source once for all the files that it has open.
void SaveSource(const Source& source, const SavePlan& plan, const std::string& path,
                const Context& context, const SaveOptions& options, int64_t max_memory_bytes);

}  // namespace shardkeep
