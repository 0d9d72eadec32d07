// The dicts and lists in which a checkpoint's tensors lay, as far as it records them. This is a
// part of ModelView.
#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// A container goes by the prefix that it gives to names, such as "app.model.". The root's is empty,
// and holds all tensors of a source that records nothing.
class Containers {
 public:
  explicit Containers(const Source& source);

  bool Has(const std::string& prefix) const { return all_.contains(prefix); }
  // Returns the innermost container of `Source::tensors()[tensor]`.
  const std::string& Of(size_t tensor) const { return of_tensor_[tensor]; }
  // Returns whether the container was a module's state dict, which has dotted keys or the modules'
  // versions.
  bool IsStateDict(const std::string& prefix) const { return state_dicts_.contains(prefix); }
  // Returns all tensors in the order in which they were stored.
  const std::vector<size_t>& order() const { return order_; }

 private:
  std::set<std::string> all_;
  std::set<std::string> state_dicts_;
  std::vector<std::string> of_tensor_;
  std::vector<size_t> order_;
};

}  // namespace shardkeep
