#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ckpt/stream/stream.h"

namespace shardkeep {

// Puts each request in a group. Those of one group want the same boxes of aliases or
// tensors_per_read, and are read together, when the turn of the first has come. The groups are in
// that order, except that a request which stands alone between two that are served early is served
// between them.
//
// Requests are in the order of the output, so each stretch of them that is served ahead of its turn
// leaves a segment half filled at both ends. Only the largest few stretches are.
std::vector<std::vector<size_t>> GroupSharedReads(const Source& source,
                                                  std::span<const StreamRequest> requests,
                                                  const StreamBudget& budget);

}  // namespace shardkeep
