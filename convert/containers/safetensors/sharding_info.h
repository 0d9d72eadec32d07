// What PyTorch's distributed checkpointing records in the metadata of a safetensors file.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "ckpt/model/box.h"
#include "convert/containers/safetensors/header.h"

namespace shardkeep {

// For each tensor of a file, where it starts in the whole tensor, in PyTorch's elements.
using SavedOffsets = std::map<std::string, Dims>;

// Returns nothing if the header has no such record, and leaves out tensors that the record does not
// list. Throws Error (kCorrupt), naming `path`, if the record is malformed.
std::optional<SavedOffsets> ReadSavedOffsets(const SafetensorsHeader& header,
                                             const std::string& path);

// Removes the record, which is true only of the file that holds it.
void EraseSavedOffsets(Attributes& metadata);

}  // namespace shardkeep
