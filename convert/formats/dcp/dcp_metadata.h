// Reads the .metadata file, the pickled index of a DCP checkpoint, as any version of PyTorch writes
// it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ckpt/model/value.h"
#include "convert/containers/stored/file_set.h"

namespace shardkeep {

inline constexpr std::string_view kDcpModule = "torch.distributed.checkpoint.";
// The attribute of the metadata in which Shardkeep stores the encoded Nesting. PyTorch ignores it.
// PyTorch's own paths cannot tell integer keys from strings, or tuples from lists.
inline constexpr const char* kDcpNestingField = "shardkeep_nesting";
// The attribute in which Shardkeep stores the metadata of a safetensors file that was converted.
// PyTorch ignores it.
inline constexpr const char* kDcpCarriedField = "shardkeep_metadata";

struct DcpMetadata {
  // The place of one torch.save archive in a data file. If the archive holds a chunk of a tensor,
  // `box` says which.
  struct Item {
    Box box;
    size_t file = 0;
    Range bytes;
  };

  struct Entry {
    std::string key;
    bool is_tensor = false;
    std::optional<DType> dtype;  // The dtype, or nothing if Shardkeep lacks it.
    Dims shape;
    std::vector<Item> items;  // The chunks of a tensor, or the one item of an object.
  };

  std::vector<Entry> entries;
  // The keys that led to each entry before PyTorch joined them with dots, if it recorded them.
  std::vector<Value::Items> paths;
  Value mcore_data;
  std::string nesting;  // The text of kDcpNestingField, or empty if there is none.
  std::string carried;  // The text of kDcpCarriedField, or empty if there is none.
};

// Reads the metadata file `name`. Adds it and the data files that it names to `files`, and checks
// that those are long enough. Throws Error: kCorrupt for damage or a missing file, and kUnsupported
// for a newer version or data that was written through an extension.
DcpMetadata ReadDcpMetadata(FileSet& files, const std::string& name);

}  // namespace shardkeep
