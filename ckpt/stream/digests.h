// The digest of one tensor or object of a Source, which is a CRC-64/XZ. It detects accidents, but
// not tampering.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ckpt/model/source.h"

namespace shardkeep {

// Returns the digest of the row-major bytes of `source.tensors()[tensor]`. If the source stores
// none, this reads the tensor to compute it.
uint64_t DigestOf(const Source& source, size_t tensor, int threads = 1);

// Returns the digest of the stored form of `source.objects()[object]`. If the source stores none,
// this reads the object to compute it.
uint64_t DigestOfObject(const Source& source, size_t object);

}  // namespace shardkeep
