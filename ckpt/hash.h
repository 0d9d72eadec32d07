// Fingerprints of tensors and objects, which are the same in every layout and format.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

struct TensorHashes {
  // The CRC-64/XZ of the row-major bytes. It detects accidents, but not tampering.
  uint64_t digest = 0;
  std::string sha256;  // The SHA-256 of the row-major bytes, in hexadecimal.
};

// Reads every tensor of `source`, and returns their hashes in the order of `source.tensors()`.
// Throws Error (kCorrupt) if a stored digest proves wrong. This call is not collective.
std::vector<TensorHashes> HashTensors(const Source& source, const Context& context = {});

}  // namespace shardkeep
