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
    Range bytes;  // Of the file.
  };

  std::vector<Entry> entries;  // In file order.
  Attributes metadata;
};

// Checks all that the format allows: that the tensors have the sizes of their shapes, and fill the
// file exactly. Throws Error, naming the file: kUnsupported for a dtype or a number of
// dimensions that Shardkeep does not have, and otherwise kCorrupt.
SafetensorsHeader ReadSafetensorsHeader(const ReadableFile& file);

// The length and the JSON, for tensors that follow in this order with no gaps.
// Throws Error (kUnsupported) if other readers would refuse it.
std::string EncodeSafetensorsHeader(std::span<const TensorInfo* const> tensors,
                                    const Attributes& metadata);

}  // namespace shardkeep
