// How ZeRO lays parameters out in the ranks' flat buffers. No I/O.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "convert/containers/stored/stored_array.h"

namespace shardkeep::deepspeed {

struct Parameter {
  std::string name;
  Dims shape;
  int64_t padding = 0;  // Unused elements after it, in stages 1 and 2.
};

// The parameters that share a flat buffer, in their order there. Their sizes have been checked.
using Group = std::vector<Parameter>;

struct StoredTensor {
  DType dtype = DType::kF32;
  Dims shape;
  // Made on demand: those of all parameters on thousands of ranks would take gigabytes.
  std::function<std::vector<Chunk>()> chunks;
};

StoredTensor WholeOf(const StoredArray& array);

enum class Partitioning : uint8_t {
  kByGroup,      // Stages 1 and 2: the parameters are joined, and then cut.
  kByParameter,  // Stage 3: each is cut, and a rank joins its pieces.
};

// The first rank whose buffer cannot be its part of `group`. There is at least one buffer.
std::optional<size_t> FindMisfit(const Group& group, Partitioning partitioning,
                                 std::span<const StoredArray> buffers);

// One tensor for each parameter, from buffers that fit.
std::vector<StoredTensor> JoinPartitions(const Group& group, Partitioning partitioning,
                                         std::span<const StoredArray> buffers);

std::vector<std::vector<std::string>> NamesOf(const std::vector<Group>& groups);

}  // namespace shardkeep::deepspeed
