// Reads the record of slices that PyTorch's distributed checkpointing (DCP) puts into the metadata
// of a safetensors file.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "ckpt/model/box.h"
#include "convert/containers/safetensors/header.h"

namespace shardkeep {

// Maps the name of each tensor in a file to the offset at which it starts in the whole tensor.
// Offsets count PyTorch's elements, which for 4-bit floats hold two values each.
using SavedOffsets = std::map<std::string, Dims>;

// Returns the offsets that `header` records, without the tensors that the record does not list, or
// nothing if there is no record. Throws Error (kCorrupt), naming `path`, if it is malformed.
std::optional<SavedOffsets> ReadSavedOffsets(const SafetensorsHeader& header,
                                             const std::string& path);

// Removes DCP's record from `metadata`, since it is true only of the file that it came from.
void EraseSavedOffsets(Attributes& metadata);

}  // namespace shardkeep
