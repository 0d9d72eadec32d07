#pragma once

#include <cstdint>

namespace shardkeep::train {

// Which of `size` samples a run takes after it has consumed `consumed`. Each epoch is another
// permutation, computed with no table.
int64_t ShuffledIndex(uint64_t seed, int64_t size, int64_t consumed);

}  // namespace shardkeep::train
