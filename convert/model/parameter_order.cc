#include "convert/model/parameter_order.h"

#include <algorithm>
#include <set>
#include <utility>

namespace shardkeep {
namespace {

// Fills `group` greedily with each tensor that fits, from the front or, if `backward`, from the
// back. Any other way to fill the group lies between those two, so it is unique if they agree.
std::optional<std::vector<size_t>> Fill(const OrderProblem& problem, size_t group, bool backward) {
  const size_t count = problem.sizes.size();
  std::vector<size_t> taken;
  int64_t left = problem.group_sizes[group];
  for (size_t i = 0; i < count && left > 0; ++i) {
    const size_t tensor = backward ? count - 1 - i : i;
    const int64_t size = problem.sizes[tensor];
    if (size == 0 || size > left) continue;
    if (!problem.fits(tensor, group, backward ? left - size : problem.group_sizes[group] - left))
      continue;
    taken.push_back(tensor);
    left -= size;
  }
  if (left > 0) return std::nullopt;
  if (backward) std::ranges::reverse(taken);
  return taken;
}

}  // namespace

std::optional<std::vector<std::vector<size_t>>> FindOnlyOrder(const OrderProblem& problem) {
  std::vector<std::vector<size_t>> groups;
  std::set<size_t> used;
  for (size_t group = 0; group < problem.group_sizes.size(); ++group) {
    std::optional<std::vector<size_t>> tensors = Fill(problem, group, false);
    if (!tensors || tensors != Fill(problem, group, true)) return std::nullopt;
    for (const size_t tensor : *tensors) {
      if (!used.insert(tensor).second) return std::nullopt;
    }
    groups.push_back(std::move(*tensors));
  }
  return groups;
}

}  // namespace shardkeep
