// Gathering messages that many ranks have in common, so that each travels once.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/dist/group.h"

namespace shardkeep {

struct Distinct {
  std::vector<std::string> messages;  // In the order of `senders`.
  std::vector<int> senders;           // The lowest rank that has each, ascending.
  std::vector<size_t> of_rank;        // Which one each rank has.
};

// Collective. Only rank 0 gets the result.
Distinct GatherDistinct(std::string message, const Group& group);

// Its two pure steps: what a rank sends first, and what rank 0 makes of that. The messages are
// still to come then.
std::string FingerprintOf(std::string_view message);
Distinct NumberFingerprints(std::span<const std::string> fingerprints);

}  // namespace shardkeep
