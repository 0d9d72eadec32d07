// Works out where ZeRO puts each parameter in the ranks' flat buffers. Nothing here does I/O.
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
  // The number of unused elements after the parameter, in ZeRO stages 1 and 2.
  int64_t padding = 0;
};

// The parameters that share a flat buffer, in their order there. Their sizes have been checked.
using Group = std::vector<Parameter>;

// A whole tensor, and where its pieces lie.
struct StoredTensor {
  DType dtype = DType::kF32;
  Dims shape;
  // Returns the tensor's chunks. They are made on demand, since those of all parameters on
  // thousands of ranks would take gigabytes.
  std::function<std::vector<Chunk>()> chunks;
};

StoredTensor WholeOf(const StoredArray& array);

enum class Partitioning : uint8_t {
  kByGroup,      // ZeRO stages 1 and 2 join the parameters, and then cut the result.
  kByParameter,  // ZeRO stage 3 cuts each parameter, and a rank joins its pieces.
};

// Returns the first rank whose buffer has the wrong dtype or size for its part of `group`, or
// nothing if all fit. `buffers` has one array for each rank, and must not be empty.
std::optional<size_t> FindMisfit(const Group& group, Partitioning partitioning,
                                 std::span<const StoredArray> buffers);

// Returns one tensor for each parameter of `group`. FindMisfit must have accepted `buffers`.
std::vector<StoredTensor> JoinPartitions(const Group& group, Partitioning partitioning,
                                         std::span<const StoredArray> buffers);

std::vector<std::vector<std::string>> NamesOf(const std::vector<Group>& groups);

}  // namespace shardkeep::deepspeed
