// Bounds on what a checkpoint may hold, far above real use. Writers and readers both enforce them,
// so nothing can be saved that cannot be loaded.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardkeep {

inline constexpr size_t kMaxDimensions = 32;  // HDF5 has the same limit.
inline constexpr size_t kMaxNameBytes = 16'000;
// Below this, a count of bits fits in 63 bits.
inline constexpr int64_t kMaxElements = int64_t{1} << 56;
inline constexpr int64_t kMaxCells = int64_t{1} << 24;  // The limit on the cells of one tensor.
inline constexpr int kMaxValueDepth = 200;
inline constexpr int64_t kMaxManifestBytes = int64_t{1} << 30;

}  // namespace shardkeep
