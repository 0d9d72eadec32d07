#pragma once

#include <span>

#include "ckpt/model/source.h"
#include "ckpt/plan/save_plan.h"
#include "convert/convert.h"
#include "convert/layout/placement.h"

namespace shardkeep {

// The plan of the save that the ranks of `layout` would make, with one placement for each tensor.
// Ranks are numbered with tp varying fastest, then ep, dp and pp.
SavePlan PlanLayout(const Source& source, const Layout& layout,
                    std::span<const Placement> placements);

// Whole tensors, spread evenly over at most `file_count` files.
SavePlan PlanWholeTensors(const Source& source, int file_count);

}  // namespace shardkeep
