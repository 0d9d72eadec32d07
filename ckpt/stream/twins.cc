#include "ckpt/stream/twins.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace shardkeep {
namespace {

// For each request, the first of its group, were there no limit on stretches.
std::vector<size_t> FindLeaders(const Source& source, std::span<const StreamRequest> requests,
                                int64_t most) {
  struct Group {
    size_t leader = 0;
    int64_t size = 0;
  };
  std::vector<size_t> leaders(requests.size());
  std::iota(leaders.begin(), leaders.end(), 0);
  std::map<std::pair<int64_t, std::vector<Box>>, Group> groups;
  for (size_t i = 0; most > 1 && i < requests.size(); ++i) {
    const TensorInfo& tensor = source.tensors()[requests[i].tensor];
    const int64_t stored =
        tensor.alias_of ? source.TensorIndex(*tensor.alias_of) : requests[i].tensor;
    const int64_t twins = source.tensors()[stored].twin_group;
    Group& group = groups[{twins != 0 ? -twins : stored, requests[i].boxes}];
    if (group.size++ % most == 0) group.leader = i;
    leaders[i] = group.leader;
  }
  return leaders;
}

struct Stretch {
  size_t begin = 0;
  size_t end = 0;
  int64_t size_bytes = 0;
};

// Runs of requests that follow leaders, and would be served in their own order. Largest first.
std::vector<Stretch> FindStretches(const Source& source, std::span<const StreamRequest> requests,
                                   std::span<const size_t> leaders) {
  std::vector<Stretch> stretches;
  for (size_t i = 0; i < requests.size(); ++i) {
    if (leaders[i] == i) continue;
    if (stretches.empty() || stretches.back().end != i || leaders[i] < leaders[i - 1])
      stretches.push_back({i, i});
    ++stretches.back().end;
    stretches.back().size_bytes += source.tensors()[requests[i].tensor].size_bytes();
  }
  std::ranges::stable_sort(stretches, std::greater(), &Stretch::size_bytes);
  return stretches;
}

}  // namespace

std::vector<std::vector<size_t>> GroupTwins(const Source& source,
                                            std::span<const StreamRequest> requests,
                                            const StreamBudget& budget) {
  std::vector<size_t> leaders = FindLeaders(source, requests, budget.twins);
  const std::vector<Stretch> stretches = FindStretches(source, requests, leaders);
  for (size_t i = budget.threads + 1; i < stretches.size(); ++i) {
    std::iota(leaders.begin() + stretches[i].begin, leaders.begin() + stretches[i].end,
              stretches[i].begin);
  }
  std::vector<std::vector<size_t>> groups(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) groups[leaders[i]].push_back(i);
  std::erase_if(groups, [](const std::vector<size_t>& group) { return group.empty(); });
  return groups;
}

}  // namespace shardkeep
