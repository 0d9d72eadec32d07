// Works out which weights an optimizer's groups hold, from their order and sizes, if the optimizer
// only numbers its parameters.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace shardkeep {

struct OrderProblem {
  // This says how many places each of the model's tensors, in the model's order, would take up in a
  // group: 1 in a list of parameters, or its number of elements in a flat buffer.
  std::vector<int64_t> sizes;
  // The number of places in each group.
  std::vector<int64_t> group_sizes;
  // Returns whether `tensor` may start at this `place` of `group`.
  std::function<bool(size_t tensor, size_t group, int64_t place)> fits;
};

// Returns the tensors of each group. A group keeps the model's order but may skip any tensor. So
// this returns nothing unless each group can be filled in just one way, and no two groups want the
// same tensor.
std::optional<std::vector<std::vector<size_t>>> FindOnlyOrder(const OrderProblem& problem);

}  // namespace shardkeep
