// The order in which a run visits its samples.
#pragma once

#include <cstdint>

namespace shardkeep::train {

// Returns the index, among `size` samples, of the one that a run takes after it has consumed
// `consumed`. Each epoch is another permutation, which is computed from `seed` and needs no table.
int64_t ShuffledIndex(uint64_t seed, int64_t size, int64_t consumed);

}  // namespace shardkeep::train
