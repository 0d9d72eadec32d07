// Gathers messages that many ranks have in common, so that each travels only once.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/dist/group.h"

namespace shardkeep {

struct Distinct {
  std::vector<std::string> messages;  // The distinct messages, in the order of `senders`.
  std::vector<int> senders;           // The lowest rank that has each message, in ascending order.
  std::vector<size_t> of_rank;        // The index in `messages` of each rank's message.
};

// Gathers every rank's `message`. Only rank 0 gets the result. All ranks must call this together.
Distinct GatherDistinct(std::string message, const Group& group);

// FingerprintOf and NumberFingerprints are the two steps of GatherDistinct that need no
// communication. Each rank first sends the fingerprint of its message. Rank 0 numbers the
// fingerprints, which fills all of a Distinct except `messages`.
std::string FingerprintOf(std::string_view message);
Distinct NumberFingerprints(std::span<const std::string> fingerprints);

}  // namespace shardkeep
