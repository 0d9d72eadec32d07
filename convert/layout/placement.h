// Applies a rule file to a layout, to find how each tensor is divided among ranks.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/convert.h"
#include "convert/model/config.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// How one tensor is divided among the ranks of a layout, according to a rule file.
struct Placement {
  int64_t stage = 0;
  // If true, the first dimension counts layers and is cut over all pipeline stages, and `stage` is
  // not used.
  bool stacks_layers = false;

  int tp_dim = 0;
  int64_t tp_parts = 1;
  // The number of tensor-parallel shards, which divides tp. Of the ranks that share a shard, the
  // first stores it.
  int64_t tp_chunks = 1;

  int64_t expert_rank = 0;
  // If set, this dimension is cut over all expert-parallel ranks, and `expert_rank` is not used.
  std::optional<int> expert_dim;
};

// Divides `layers` into `chunks` consecutive chunks that are as even as they can be, and returns
// the layers of the chunk numbered `chunk`. Chunks go to the pipeline stages in turn.
Range LayersOfChunk(int64_t layers, int64_t chunks, int64_t chunk);

// Returns a placement for each tensor of `source`. Throws Error (kInvalidArgument) if `layout` does
// not fit the model, or if no rule covers one of its weights. Other tensors that no rule covers
// go to the first pipeline stage, and only dp cuts them.
std::vector<Placement> PlaceTensors(const Source& source, const Layout& layout, const Rules& rules,
                                    const ModelConfig& config, const Context& context);

}  // namespace shardkeep
