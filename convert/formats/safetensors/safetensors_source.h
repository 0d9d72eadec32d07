#pragma once

#include <map>
#include <string>
#include <vector>

#include "ckpt/io/file_system.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Files that make up one checkpoint. Their names are relative to `directory`.
struct SafetensorsSet {
  std::string format;
  std::string path;
  std::string directory;
  std::vector<std::string> weights;     // In safetensors format.
  std::vector<std::string> side_files;  // Each becomes a file object.
  std::vector<StoredFile> others;       // Only listed.
  ObjectSupport object_support = ObjectSupport::kNone;
};

// Throws Error (kCorrupt) if a file is malformed, or two hold the same tensor.
SourcePtr OpenSafetensorsSet(FileSystem& fs, const SafetensorsSet& set);

SourcePtr OpenSafetensors(FileSystem& fs, const std::string& path);

}  // namespace shardkeep
