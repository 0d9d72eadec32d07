// Random ids for saves and temporary names.
#pragma once

#include <cstdint>

namespace shardkeep {

// Returns 64 bits from the operating system, whatever seeds the program has set.
uint64_t RandomId();

}  // namespace shardkeep
