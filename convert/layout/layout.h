#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardkeep {

// The degrees of parallelism that a checkpoint is cut for.
struct Layout {
  int64_t tp = 1;
  int64_t pp = 1;
  int64_t vpp = 1;
  int64_t ep = 1;
  int64_t dp = 1;
  int64_t cp = 1;  // Repeats the weights, so it changes nothing that is stored.

  bool NeedsRules() const { return tp > 1 || pp > 1 || vpp > 1 || ep > 1; }
};

// "tp=2,pp=2,dp=4"; a missing axis is 1. Throws Error (kInvalidArgument).
Layout ParseLayout(std::string_view text);

}  // namespace shardkeep
