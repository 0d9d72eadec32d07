// Recognises the names under which per-rank values are stored, such as "rng@rank2of8".
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/model/state_dict.h"

namespace shardkeep {

// Returns the number of ranks that saved `name` per rank, if any did. `entries` must be sorted by
// name.
template <typename Entry>
std::optional<int64_t> SavingRanks(const std::vector<Entry>& entries, const std::string& name) {
  const std::string start = name + '@';
  for (auto entry = std::ranges::lower_bound(entries, start, {}, &Entry::name);
       entry != entries.end() && entry->name.starts_with(start); ++entry) {
    if (const auto count = PerRankCount(entry->name, name)) return count;
  }
  return std::nullopt;
}

// Returns "rng" for "rng@rank2of8". Any other name stays as it is.
inline std::string WithoutRank(const std::string& stored) {
  const std::string name = stored.substr(0, stored.rfind('@'));
  return PerRankCount(stored, name) ? name : stored;
}

}  // namespace shardkeep
