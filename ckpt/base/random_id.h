#pragma once

#include <cstdint>

namespace shardkeep {

// 64 bits from the operating system, whatever seeds the program has set.
uint64_t RandomId();

}  // namespace shardkeep
