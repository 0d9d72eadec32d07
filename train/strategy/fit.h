// Parses a parallel layout, and checks it against the model and the number of ranks.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "convert/convert.h"
#include "train/strategy/model.h"
#include "train/strategy/topology.h"

namespace shardkeep::train {

// Returns the sizes that `layout` means for a job of `ranks` ranks. If the layout gives dp as 0, dp
// takes the ranks that are left. Throws Error (kInvalidArgument), naming `origin` and the nearest
// value that would do, unless the sizes divide the model and the ranks.
Parallelism FitLayout(const Layout& layout, bool sequence_parallel, int ranks,
                      const Architecture& architecture, std::string_view origin);

// Parses `text` as ParseLayout does, except that the text may be empty, and dp is 0 unless it is
// given.
Layout ParseJobLayout(std::string_view text);

// Returns the positive number nearest to `value` for which `fits` is true, and the smaller of two
// that are equally near. `fits` must be true for 1.
int64_t NearestThat(int64_t value, const std::function<bool(int64_t)>& fits);

// Returns a text for the user, such as "tp=2,pp=2,dp=1, sequence-parallel".
std::string DescribeLayout(const Parallelism& sizes);

}  // namespace shardkeep::train
