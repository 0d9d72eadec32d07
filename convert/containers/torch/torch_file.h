#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "convert/containers/pickle/python.h"
#include "convert/containers/stored/file_set.h"
#include "convert/containers/torch/module_versions.h"

namespace shardkeep {

// What torch.save wrote, as inert data. Nothing in it has been executed, and no tensor read.
struct TorchFile {
  struct Tensor {
    StoredArray array;
    std::string problem;  // If set, why it cannot be read: "it is sparse".
  };

  std::string path;
  Value root;  // As convert/containers/pickle/python.h describes. A tensor is a reference into
               // `tensors`.
  std::vector<Tensor> tensors;
  std::map<std::string, ModuleVersions> module_versions;  // By flat name.
  std::map<std::string, std::shared_ptr<Record>> extras;  // A zip's entries that are not torch's.

  // Null unless `value` is a tensor. Throws Error (kUnsupported) for one that cannot be read.
  const StoredArray* ArrayOf(const Value* value) const;
};

// By the first bytes of a file. Any zip archive passes.
bool LooksLikeTorchFile(std::string_view start);

// Reads a file, zip or legacy, or one that lies in `range` of it. Its records are added to `files`.
// Throws Error: kCorrupt if it is cut off, damaged or something else, with the cause.
TorchFile ReadTorchFile(FileSet& files, size_t file, std::optional<Range> range = {});

// `value` with the tensors that it refers to read into it.
Value WithTensorsInline(const Value& value, const TorchFile& file, const FileSet& files);

}  // namespace shardkeep
