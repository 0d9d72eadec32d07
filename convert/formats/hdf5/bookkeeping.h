// What an export holds besides its datasets, where no listing of them shows it. See docs/hdf5.md.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// Attributes of the root group: an encoded Bookkeeping, and a reference to a dataset without a
// name, which holds the stored forms of the objects one after another.
inline constexpr const char* kBookkeepingAttribute = "shardkeep";
inline constexpr const char* kObjectsAttribute = "shardkeep_objects";

// Whether an export has this attribute on its datasets, or else on its root.
bool IsBookkeepingAttribute(std::string_view name, bool of_dataset);

struct Bookkeeping {
  Attributes metadata;
  std::map<std::string, Attributes> attributes;  // By tensor.
  std::vector<ObjectInfo> objects;
};

std::string EncodeBookkeeping(const Contents& contents);

// Throws Error (kCorrupt or kUnsupported), naming `path`.
Bookkeeping DecodeBookkeeping(std::string_view bytes, const std::string& path);

}  // namespace shardkeep
