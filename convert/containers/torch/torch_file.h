// Parses the files that torch.save writes, without executing anything in them.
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

// The contents of a torch.save file. The tensors' data has not been read.
struct TorchFile {
  struct Tensor {
    StoredArray array;
    // If not empty, a clause that says why the tensor cannot be read, such as "it is sparse".
    std::string problem;
  };

  std::string path;
  // The saved object, in the form that convert/containers/pickle/python.h describes. Each tensor in
  // it is a "tensor reference" with an index into `tensors`.
  Value root;
  std::vector<Tensor> tensors;
  // The modules' versions in each state dict, by the state dict's dotted name.
  std::map<std::string, ModuleVersions> module_versions;
  // The entries of the zip archive that are not PyTorch's own, by name.
  std::map<std::string, std::shared_ptr<Record>> extras;

  // Returns the array of the tensor that `value` refers to, or null if `value` is null or no
  // tensor. Throws Error (kUnsupported) for a tensor that cannot be read.
  const StoredArray* ArrayOf(const Value* value) const;
};

// Returns whether `start`, the first bytes of a file, could be from torch.save. Any zip archive
// passes.
bool LooksLikeTorchFile(std::string_view start);

// Parses the file numbered `file` in `files`, or only the bytes `range` of it, in the zip format or
// the legacy one. Adds its storages to `files` as records. Throws Error with the cause: kCorrupt if
// it is cut off, damaged or unknown, and kUnsupported for TorchScript, a plain pickle and the like.
TorchFile ReadTorchFile(FileSet& files, size_t file, std::optional<Range> range = {});

// Returns `value`, a part of `file`, with each tensor reference replaced by a "tensor" that holds
// its data. Throws Error (kUnsupported) for a tensor that cannot be read, or that is too large for
// FileSet::ReadBytes.
Value WithTensorsInline(const Value& value, const TorchFile& file, const FileSet& files);

}  // namespace shardkeep
