// Encodes what an HDF5 export holds besides its tensors: metadata, the tensors' attributes and the
// list of objects. It is stored where a listing of the datasets does not show it. See docs/hdf5.md.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// The names of two attributes of the root group. The first holds an encoded Bookkeeping. The second
// refers to a dataset without a name, which holds the objects' bytes one after another.
inline constexpr const char* kBookkeepingAttribute = "shardkeep";
inline constexpr const char* kObjectsAttribute = "shardkeep_objects";

// Returns whether an export itself writes the attribute `name`: on its datasets if `of_dataset` is
// set, and otherwise on its root.
bool IsBookkeepingAttribute(std::string_view name, bool of_dataset);

struct Bookkeeping {
  Attributes metadata;
  std::map<std::string, Attributes> attributes;  // The attributes of each tensor, by its name.
  std::vector<ObjectInfo> objects;
};

std::string EncodeBookkeeping(const Contents& contents);

// Decodes what EncodeBookkeeping returned. Throws Error, naming `path`: kCorrupt if `bytes` are
// damaged, and kUnsupported if a newer Shardkeep wrote them.
Bookkeeping DecodeBookkeeping(std::string_view bytes, const std::string& path);

}  // namespace shardkeep
