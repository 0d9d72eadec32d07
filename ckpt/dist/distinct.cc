#include "ckpt/dist/distinct.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "ckpt/base/archive.h"
#include "ckpt/digest/sha256.h"

namespace shardkeep {

std::string FingerprintOf(std::string_view message) {
  // Not a CRC: a collision would silently give one rank another's message.
  Sha256 sha256;
  sha256.Add(AsBytes(message));
  return sha256.Finish();
}

Distinct NumberFingerprints(std::span<const std::string> fingerprints) {
  Distinct distinct;
  std::unordered_map<std::string_view, size_t> numbers;
  for (int rank = 0; rank < std::ssize(fingerprints); ++rank) {
    const auto [entry, is_new] = numbers.try_emplace(fingerprints[rank], numbers.size());
    if (is_new) distinct.senders.push_back(rank);
    distinct.of_rank.push_back(entry->second);
  }
  return distinct;
}

Distinct GatherDistinct(std::string message, const Group& group) {
  Distinct distinct;
  if (group.size() == 1) {
    distinct = {{}, {0}, {0}};
    distinct.messages.push_back(std::move(message));
    return distinct;
  }
  const std::vector<std::string> fingerprints =
      group.Collect([&] { return FingerprintOf(message); });
  const std::vector<int> senders = group.OnRoot([&] {
    distinct = NumberFingerprints(fingerprints);
    return distinct.senders;
  });
  std::vector<std::string> all = group.Collect(
      [&] { return std::ranges::binary_search(senders, group.rank()) ? std::move(message) : ""; });
  for (const int rank : distinct.senders) distinct.messages.push_back(std::move(all[rank]));
  return distinct;
}

}  // namespace shardkeep
