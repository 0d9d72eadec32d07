// Reads and writes the header of a safetensors file.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ckpt/io/file_system.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

struct SafetensorsHeader {
  struct Entry {
    TensorInfo tensor;
    Range bytes;  // Where the tensor's data lies, counted from the start of the file.
  };

  std::vector<Entry> entries;  // The tensors, in the order of their data in the file.
  Attributes metadata;
};

// Reads the header of `file`, and checks that the tensors have the sizes of their shapes and fill
// the file exactly. Throws Error, naming the file: kUnsupported for a dtype or a number of
// dimensions that Shardkeep does not have, and kCorrupt for a malformed file.
SafetensorsHeader ReadSafetensorsHeader(const ReadableFile& file);

// Returns the start of a file, which is the header's length and its JSON, for `tensors` whose data
// follows in this order with no gaps. Throws Error (kUnsupported) if other readers would refuse the
// header.
std::string EncodeSafetensorsHeader(std::span<const TensorInfo* const> tensors,
                                    const Attributes& metadata);

}  // namespace shardkeep
