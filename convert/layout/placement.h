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

// What the rules mean for one tensor in one layout.
struct Placement {
  int64_t stage = 0;
  bool stacks_layers = false;  // If set, its first dimension is cut over all stages instead.

  int tp_dim = 0;
  int64_t tp_parts = 1;
  int64_t tp_chunks = 1;  // Divides tp. Each goes to the first of the ranks that share it.

  int64_t expert_rank = 0;
  std::optional<int> expert_dim;  // If set, it is cut over all expert ranks instead.
};

// The layers of run `run`, of `runs` that are as even as they can be. Runs go to the stages in
// turn.
Range LayersOfRun(int64_t layers, int64_t runs, int64_t run);

// One for each tensor of the source. Throws Error (kInvalidArgument) if the layout does not fit the
// model, or no rule covers one of its weights. Other tensors stay whole on the first stage.
std::vector<Placement> PlaceTensors(const Source& source, const Layout& layout, const Rules& rules,
                                    const ModelConfig& config, const Context& context);

}  // namespace shardkeep
