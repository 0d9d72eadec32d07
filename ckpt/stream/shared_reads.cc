#include "ckpt/stream/shared_reads.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace shardkeep {
namespace {

// Returns the leader of each request, which is the first request of its group. It ignores the limit
// on how many stretches are served early.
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
    const int64_t shared = source.tensors()[stored].read_group;
    Group& group = groups[{shared != 0 ? -shared : stored, requests[i].boxes}];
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

// Returns the stretches of requests that follow leaders and would be served in their own order, the
// largest first. An ungrouped request between two of them belongs to the stretch.
std::vector<Stretch> FindStretches(const Source& source, std::span<const StreamRequest> requests,
                                   std::span<const size_t> leaders) {
  std::vector<bool> is_followed(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    if (leaders[i] != i) is_followed[leaders[i]] = true;
  }
  std::vector<Stretch> stretches;
  bool is_open = false;
  for (size_t i = 0; i < requests.size(); ++i) {
    if (is_followed[i]) is_open = false;
    if (leaders[i] == i) continue;
    if (!is_open || leaders[i] < leaders[stretches.back().end - 1]) stretches.push_back({i});
    is_open = true;
    stretches.back().end = i + 1;
    stretches.back().size_bytes += source.tensors()[requests[i].tensor].size_bytes();
  }
  std::ranges::stable_sort(stretches, std::greater(), &Stretch::size_bytes);
  return stretches;
}

}  // namespace

std::vector<std::vector<size_t>> GroupSharedReads(const Source& source,
                                                  std::span<const StreamRequest> requests,
                                                  const StreamBudget& budget) {
  std::vector<size_t> leaders = FindLeaders(source, requests, budget.tensors_per_read);
  const std::vector<Stretch> stretches = FindStretches(source, requests, leaders);
  // For each leader, the request whose turn it shares.
  std::vector<size_t> turns(requests.size());
  std::iota(turns.begin(), turns.end(), 0);
  for (int64_t number = 0; number < std::ssize(stretches); ++number) {
    for (size_t i = stretches[number].begin; i < stretches[number].end; ++i) {
      if (number > budget.threads) {
        leaders[i] = i;
      } else {
        turns[i] = leaders[i] != i ? leaders[i] : turns[i - 1];
      }
    }
  }
  std::vector<std::vector<size_t>> groups(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) groups[leaders[i]].push_back(i);
  std::erase_if(groups, [](const std::vector<size_t>& group) { return group.empty(); });
  std::ranges::stable_sort(groups, {},
                           [&](const std::vector<size_t>& group) { return turns[group[0]]; });
  return groups;
}

}  // namespace shardkeep
