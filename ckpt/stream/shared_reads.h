// Orders a stream's requests so that tensors made from the same stored elements can share a read.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ckpt/stream/stream.h"

namespace shardkeep {

// Returns groups of indices into `requests`, in the order in which to read them. The requests of a
// group want the same boxes of aliases, or of tensors with one TensorInfo::read_group. They are
// read together, at the turn of the first. An ungrouped request between two that are served early
// is served early too, between them.
//
// Requests are in the order of the output, so each stretch of them that is served ahead of its turn
// leaves a segment half filled at both ends. Only the largest few stretches are therefore served
// early.
std::vector<std::vector<size_t>> GroupSharedReads(const Source& source,
                                                  std::span<const StreamRequest> requests,
                                                  const StreamBudget& budget);

}  // namespace shardkeep
