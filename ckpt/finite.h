#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// A complex value counts once for each of its two parts.
struct NonFinite {
  std::string tensor;
  int64_t nans = 0;
  int64_t infinities = 0;
  Dims first;  // The position of the first of them.
};

// Collective: the ranks share the reading, and all get the whole list, in the order of the names.
// An alias is reported under its target's name alone.
std::vector<NonFinite> FindNonFinite(const Source& source, const Context& context = {});

}  // namespace shardkeep
