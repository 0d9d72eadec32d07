#pragma once

#include <string>
#include <string_view>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Entries of the archive that PyTorch passes over, so that a state dict gains no keys. A file
// object is one under its own name. This one lists, each followed by a zero byte, the objects that
// would otherwise be taken apart.
inline constexpr std::string_view kWholeObjectsEntry = "shardkeep/objects";
// This one holds the metadata of the safetensors file that was converted.
inline constexpr std::string_view kCarriedMetadataEntry = "shardkeep/metadata";

// One file that torch.save wrote.
SourcePtr OpenTorch(const std::string& path, const Context& context);

}  // namespace shardkeep
