// The pickled index of a distributed checkpoint, in any version.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ckpt/model/value.h"
#include "convert/containers/stored/file_set.h"

namespace shardkeep {

inline constexpr std::string_view kDcpModule = "torch.distributed.checkpoint.";
// An attribute that PyTorch ignores. Its own paths cannot tell integer keys from strings, or tuples
// from lists.
inline constexpr const char* kDcpNestingField = "shardkeep_nesting";
// Another such attribute, with the metadata of the safetensors file that was converted.
inline constexpr const char* kDcpCarriedField = "shardkeep_metadata";

struct DcpMetadata {
  // An archive as torch.save writes it, and for a tensor the box that it holds.
  struct Item {
    Box box;
    size_t file = 0;
    Range bytes;
  };

  struct Entry {
    std::string key;
    bool is_tensor = false;
    std::optional<DType> dtype;  // Empty if Shardkeep has none like it.
    Dims shape;
    std::vector<Item> items;  // An object has one.
  };

  std::vector<Entry> entries;
  std::vector<Value::Items> paths;  // Of the keys, before they were joined.
  Value mcore_data;
  std::string nesting;  // Empty unless Shardkeep wrote it.
  std::string carried;  // Likewise; the text of kDcpCarriedField.
};

// Adds the files that it names to `files`, and checks that they are long enough. Throws Error.
DcpMetadata ReadDcpMetadata(FileSet& files, const std::string& name);

}  // namespace shardkeep
