#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/base/progress.h"
#include "ckpt/io/file_system.h"
#include "ckpt/model/source.h"
#include "ckpt/stream/budget.h"
#include "convert/containers/export_file.h"

namespace shardkeep {

// One safetensors file, laid out but not written.
struct SafetensorsPlan {
  std::vector<size_t> tensors;  // Of the source, in file order.
  std::string header;
  int64_t size_bytes = 0;
};

// The format has no aliases, so each name gets its own bytes. `metadata` goes before the source's.
SafetensorsPlan PlanSafetensors(const Source& source, std::vector<size_t> tensors,
                                Attributes metadata);

// Creates and syncs the file, but not its directory. Counts all its bytes on `meter`.
void WriteSafetensors(const Source& source, const SafetensorsPlan& plan, FileSystem& fs,
                      const std::string& path, const StreamBudget& budget, ProgressMeter& meter);

// Returns a safetensors file with these `tensors` of `source`, which is borrowed. `metadata` takes
// precedence over the source's own.
ExportFile SafetensorsFile(std::string name, const Source& source, std::vector<size_t> tensors,
                           Attributes metadata = {});

}  // namespace shardkeep
