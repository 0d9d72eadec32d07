// Writing the files of another format. A format plans its files; this writes and publishes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/base/progress.h"
#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/stream/budget.h"

namespace shardkeep {

struct ExportFile {
  std::string name;  // It may lie in subdirectories.
  int64_t size_bytes = 0;
  // Creates and syncs the file at `path`, and counts its bytes. Empty for a file that is
  // written along with the one before it.
  std::function<void(FileSystem&, const std::string& path, const StreamBudget&, ProgressMeter&)>
      write;
};

// The source is borrowed.
ExportFile SafetensorsFile(std::string name, const Source& source, std::vector<size_t> tensors,
                           Attributes metadata = {});
ExportFile ObjectFile(std::string name, const Source& source, size_t object);
ExportFile TextFile(std::string name, std::string text);

// Returns the companions of `source` as files of a DCP, Megatron or DeepSpeed checkpoint, with
// `prefix` before their names. The source is borrowed.
std::vector<ExportFile> CompanionFiles(const Source& source, const std::string& prefix = "");

// Gives the file a share in the source that it borrows.
void KeepAlive(ExportFile& file, const SourcePtr& source);

// Collective. The ranks share the files, and write them into `directory`.
void WriteExportFiles(const Source& source, std::span<const ExportFile> files,
                      const std::string& directory, int64_t max_memory_bytes,
                      const Context& context);

}  // namespace shardkeep
