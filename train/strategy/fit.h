#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "convert/convert.h"
#include "train/strategy/model.h"
#include "train/strategy/topology.h"

namespace shardkeep::train {

// The sizes that `layout` means for a job of `ranks`; dp takes what is left if the layout gives it
// as 0. Throws Error (kInvalidArgument), naming `origin` and the nearest value that would do,
// unless they divide the model and the ranks.
Parallelism FitLayout(const Layout& layout, bool sequence_parallel, int ranks,
                      const Architecture& architecture, std::string_view origin);

// As ParseLayout, but dp is 0 unless it is given, and the text may be empty.
Layout ParseJobLayout(std::string_view text);

// The positive number nearest to `value` that `fits`, the smaller of two. 1 must fit.
int64_t NearestThat(int64_t value, const std::function<bool(int64_t)>& fits);

// "tp=2,pp=2,dp=1, sequence-parallel"
std::string DescribeLayout(const Parallelism& sizes);

}  // namespace shardkeep::train
