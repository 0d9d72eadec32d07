// Names for the parameters of an optimizer that only numbers them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace shardkeep {

struct OrderProblem {
  // For each of the model's tensors, in the model's order, the places that it would take up: 1 in
  // a list of parameters, or its elements in a flat buffer.
  std::vector<int64_t> sizes;
  std::vector<int64_t> group_sizes;
  std::function<bool(size_t tensor, size_t group, int64_t place)> fits;
};

// The tensors of each group. A group keeps the model's order but may skip any tensor, so there is
// an answer only if each can be filled in just one way, and no two want the same tensor.
std::optional<std::vector<std::vector<size_t>>> FindOnlyOrder(const OrderProblem& problem);

}  // namespace shardkeep
