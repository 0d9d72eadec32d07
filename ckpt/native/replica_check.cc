#include "ckpt/native/replica_check.h"

#include <algorithm>
#include <map>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/serialization.h"
#include "ckpt/plan/holdings.h"

namespace shardkeep {
namespace {

// The finalizer of SplitMix64. Terms are linear, so unmixed differences could cancel in a sum.
uint64_t Mix(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

[[noreturn]] void FailNamingRanks(const TensorInfo& tensor, const std::vector<std::string>& ranks) {
  std::map<Box, std::map<uint64_t, std::vector<int>>> versions;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    std::map<Box, uint64_t> terms;
    Decode(ranks[rank], terms);
    for (const auto& [box, term] : terms) versions[box][term].push_back(rank);
  }
  for (const auto& [box, by_term] : versions) {
    if (by_term.size() == 1) continue;
    std::vector<std::vector<int>> camps;
    camps.reserve(by_term.size());
    for (const auto& [term, holders] : by_term) camps.push_back(holders);
    std::ranges::sort(camps);
    Fail(
        ErrorKind::kInvalidArgument,
        "tensor {} has replicas that differ at {}, between {} and {}. If they are different parts, "
        "correct their offsets; if they differ by design, ask to take the first.",
        Quoted(tensor.name), FormatBox(box), FormatRanks(camps[0]), FormatRanks(camps[1]));
  }
  throw std::logic_error("replicas were miscounted");
}

}  // namespace

void CheckReplicasAgree(const Catalog& catalog, std::span<const Replica> mine, const Group& group) {
  // The stored copy counts against all others, so that equal copies add up to zero.
  std::vector<uint64_t> balances(catalog.tensors.size());
  for (const Replica& replica : mine) {
    const auto& [tensor, box] = replica.piece;
    const uint64_t place = FlatIndex(WholeBox(catalog.tensors[tensor].shape), box.offset);
    const uint64_t weight = replica.is_stored ? 1 - replica.holder_count : 1;
    balances[tensor] += weight * Mix(replica.term + Mix(place));
  }
  group.AllReduce(balances, Reduction::kSum);
  const size_t bad =
      std::ranges::find_if(balances, [](uint64_t sum) { return sum != 0; }) - balances.begin();
  if (bad == balances.size()) return;

  const std::vector<std::string> ranks = group.Collect([&] {
    std::map<Box, uint64_t> terms;
    for (const Replica& replica : mine) {
      if (replica.piece.tensor == bad) terms[replica.piece.box] = replica.term;
    }
    return Encode(terms);
  });
  group.OnRoot([&]() -> std::string { FailNamingRanks(catalog.tensors[bad], ranks); });
}

}  // namespace shardkeep
