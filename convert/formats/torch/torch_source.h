// Opens a torch.save file as a Source. Shardkeep keeps its own additions in entries of the zip
// archive that PyTorch ignores, so that a state dict gains no keys. Each side file is such an
// entry, under its object's name.
#pragma once

#include <string>
#include <string_view>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// The archive's entry that lists the objects that must not be taken apart. A zero byte follows each
// name.
inline constexpr std::string_view kWholeObjectsEntry = "shardkeep/objects";
// The archive's entry that holds the metadata of a safetensors file that was converted.
inline constexpr std::string_view kCarriedMetadataEntry = "shardkeep/metadata";

// Opens the file at `path`, which torch.save wrote, without executing anything in it.
SourcePtr OpenTorch(const std::string& path, const Context& context);

}  // namespace shardkeep
