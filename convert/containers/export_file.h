// A file that a format has planned and that a conversion will write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ckpt/base/progress.h"
#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/stream/budget.h"

namespace shardkeep {

struct SafetensorsPlan;

struct ExportFile {
  std::string name;  // It may lie in subdirectories.
  int64_t size_bytes = 0;
  // Creates and syncs the file at `path`, and counts its bytes. Empty for a file that is
  // written along with the one before it.
  std::function<void(FileSystem&, const std::string& path, const StreamBudget&, ProgressMeter&)>
      write;
  // If the file is a safetensors file, this is its layout, by which several ranks can write it.
  std::shared_ptr<const SafetensorsPlan> safetensors;
};

// Returns a file that holds the bytes of one object of `source`, which is borrowed.
ExportFile ObjectFile(std::string name, const Source& source, size_t object);
ExportFile TextFile(std::string name, std::string text);

// Gives the file a share in the source that it borrows.
void KeepAlive(ExportFile& file, const SourcePtr& source);

}  // namespace shardkeep
