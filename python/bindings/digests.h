// Computes the digests of tensors in memory, as a checkpoint would store them.
#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

// Adds digest_shares, fingerprints and fingerprint_keys to `module`.
void BindDigests(nb::module_& module);

}  // namespace shardkeep::python
