// Fingerprints of tensors and objects, which are the same in every layout and format.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

struct TensorHashes {
  uint64_t digest = 0;
  std::string sha256;  // In hex.
};

// Reads every tensor. Throws Error (kCorrupt) if a stored digest proves wrong. Not collective.
std::vector<TensorHashes> HashTensors(const Source& source, const Context& context = {});

}  // namespace shardkeep
