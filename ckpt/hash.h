// Fingerprints of tensors and objects, which are the same in every layout and format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// The CRC-64/XZ of the row-major bytes: the stored one, or else computed by reading them. It finds
// accidents, not tampering.
uint64_t DigestOf(const Source& source, size_t tensor, int threads = 1);

// The same for the stored form of an object.
uint64_t DigestOfObject(const Source& source, size_t object);

struct TensorHashes {
  uint64_t digest = 0;
  std::string sha256;  // In hex.
};

// Reads every tensor. Throws Error (kCorrupt) if a stored digest proves wrong. Not collective.
std::vector<TensorHashes> HashTensors(const Source& source, const Context& context = {});

}  // namespace shardkeep
