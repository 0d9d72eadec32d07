// Plans which file gets which part of each tensor, when a conversion writes shards.
#pragma once

#include <span>

#include "ckpt/model/source.h"
#include "ckpt/plan/save_plan.h"
#include "convert/convert.h"
#include "convert/layout/placement.h"

namespace shardkeep {

// Returns the plan of the save that the ranks of `layout` would make. `placements` has one entry
// for each tensor of `source`. Ranks are numbered with tp varying fastest, then ep, dp and pp.
SavePlan PlanLayout(const Source& source, const Layout& layout,
                    std::span<const Placement> placements);

// Returns a plan that keeps the tensors of `source` whole, and spreads them evenly over at most
// `file_count` files.
SavePlan PlanWholeTensors(const Source& source, int file_count);

}  // namespace shardkeep
