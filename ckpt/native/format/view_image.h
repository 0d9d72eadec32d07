// Builds the HDF5 file that WriteView writes.
#pragma once

#include <string>

#include "ckpt/native/format/manifest.h"

namespace shardkeep {

// The attribute of the root group that marks a view, and names its checkpoint.
inline constexpr const char* kViewAttribute = "shardkeep_view_of";

// Returns the bytes of an HDF5 file with one virtual dataset per tensor, over the shards in
// `directory`.
std::string BuildViewImage(const Manifest& manifest, const std::string& directory);

}  // namespace shardkeep
