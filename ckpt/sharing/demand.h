// Tells all ranks of a load which of them want which boxes, for the tensors where that matters.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ckpt/dist/group.h"
#include "ckpt/model/runs.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// A box that this rank wants. `tensor` is no alias, and the box is not empty.
struct Want {
  size_t tensor = 0;
  const Box* box = nullptr;
};

// A box of a tensor, and the ranks that want exactly that box.
struct Share {
  Box box;
  uint32_t audience = 0;  // The index in `Demand::audiences`.
};

// What the ranks want of the tensors whose reads they may have in common.
struct Demand {
  std::vector<Runs> audiences;  // Ascending lists of ranks.
  // Each pattern lists the shares of a tensor, sorted by their boxes. Layers repeat, so many
  // tensors have the same pattern.
  std::vector<std::vector<Share>> patterns;
  std::vector<size_t> tensors;       // The tensors, in ascending order.
  std::vector<uint32_t> pattern_of;  // The index in `patterns` for each of `tensors`.
};

// Returns whether a rank that alone wants `part` of the stored piece `stored` wastes little by
// reading it itself. Storage is read and checked in blocks, so that needs long runs of bytes.
bool IsCheapAlone(const Box& part, const Box& stored, DType dtype, bool is_transposed);

// Returns the demand of all ranks. It leaves out the tensors that the ranks divide among them
// without overlap, each in parts that are cheap to read alone. If that holds for all tensors, the
// cost is one AllReduce. `wants` must be sorted by tensor and box, with no duplicates. All ranks
// must call this together, with sources whose tensors lie alike in their files.
Demand GatherDemand(const Source& source, std::span<const Want> wants, const Group& group);

}  // namespace shardkeep
