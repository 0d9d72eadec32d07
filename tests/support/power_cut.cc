#include "tests/support/power_cut.h"

#include <random>
#include <set>
#include <vector>

namespace shardkeep::testing {
namespace {

using Data = MemoryDisk::Data;
using Subset = std::vector<bool>;

constexpr size_t kMostForAllSubsets = 5;
constexpr int kSeededSubsets = 8;

// Returns `keep` with the earlier changes to the same names, without which its changes cannot be
// kept.
Subset WithPredecessors(const MemoryDisk& disk, Subset keep) {
  const std::vector<size_t>& unsynced = disk.unsynced_changes();
  for (size_t later = keep.size(); later-- > 0;) {
    for (size_t i = 0; i < later && keep[later]; ++i) {
      if (disk.change(unsynced[i]).SharesNameWith(disk.change(unsynced[later]))) keep[i] = true;
    }
  }
  return keep;
}

std::set<Subset> Subsets(const MemoryDisk& disk, std::mt19937& random) {
  const size_t count = disk.unsynced_changes().size();
  std::set<Subset> subsets;
  const auto add = [&](const auto& keeps) {
    Subset keep(count);
    for (size_t i = 0; i < count; ++i) keep[i] = keeps(i);
    subsets.insert(WithPredecessors(disk, keep));
  };
  if (count <= kMostForAllSubsets) {
    for (size_t bits = 0; bits >> count == 0; ++bits) {
      add([&](size_t i) { return (bits >> i & 1) != 0; });
    }
    return subsets;
  }
  subsets = {Subset(count, false), Subset(count, true)};
  for (size_t single = 0; single < count; ++single) {
    add([&](size_t i) { return i == single; });
    Subset others(count, true);
    others[single] = false;
    subsets.insert(others);
  }
  for (int seeded = 0; seeded < kSeededSubsets; ++seeded) {
    add([&](size_t) { return random() % 2 == 0; });
  }
  return subsets;
}

}  // namespace

MemoryDisk OnlySynced(const MemoryDisk& disk) {
  return disk.AfterPowerCut(Subset(disk.unsynced_changes().size()), [] { return Data::kLost; });
}

void ForEachPowerCut(const MemoryDisk& disk, const std::function<void(const MemoryDisk&)>& visit) {
  std::mt19937 random(disk.change_count());
  for (const Subset& keep : Subsets(disk, random)) {
    for (const Data data : {Data::kLost, Data::kKept, Data::kZeros, Data::kTorn}) {
      visit(disk.AfterPowerCut(keep, [&] { return data; }));
      if (!disk.HasUnsyncedData()) break;
    }
  }
}

}  // namespace shardkeep::testing
