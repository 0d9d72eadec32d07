// The digest of one tensor or object of a Source, which is a CRC-64/XZ. It detects accidents, but
// not tampering.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ckpt/base/progress.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Returns the digest of the row-major bytes of `source.tensors()[tensor]`. If the source stores
// none, this reads the tensor to compute it.
uint64_t DigestOf(const Source& source, size_t tensor, int threads = 1);

// Returns the digests of `tensors`, in one pass over the source, and adds their sizes to `meter`.
std::vector<uint64_t> DigestsOf(const Source& source, std::span<const size_t> tensors, int threads,
                                ProgressMeter& meter);

// Returns the digest of the stored form of `source.objects()[object]`. If the source stores none,
// this reads the object to compute it.
uint64_t DigestOfObject(const Source& source, size_t object);

}  // namespace shardkeep
