// Writes any Source as a native checkpoint, for conversions.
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

// Writes `source` as a native checkpoint at `path`, with the guarantees of Save, and cuts its
// tensors as `plan` does. All ranks must call this together. The plan's ranks need not exist: its
// files are divided among the ranks that do, and each reads the source once for all the files that
// it has open.
//
// `max_memory_bytes` limits this process's peak resident memory. It uses `overwrite`, `step`,
// `extensions` and `metric` of `options`, and takes the metadata from `source`.
void SaveSource(const Source& source, const SavePlan& plan, const std::string& path,
                const Context& context, const SaveOptions& options, int64_t max_memory_bytes);

}  // namespace shardkeep
