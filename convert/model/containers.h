// Tells in which nested dicts and lists a checkpoint's tensors were saved, as far as the checkpoint
// records that. This is a part of ModelView.
#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// A container is identified by the prefix that it gives to names, such as "app.model.". The root's
// prefix is empty. If a source records no nesting, the root holds all its tensors.
class Containers {
 public:
  explicit Containers(const Source& source);

  bool Has(const std::string& prefix) const { return all_.contains(prefix); }
  // Returns the innermost container of `Source::tensors()[tensor]`.
  const std::string& Of(size_t tensor) const { return of_tensor_[tensor]; }
  // Returns whether the container was a module's state dict. It counts as one if it has dotted
  // keys, or the module versions that PyTorch attaches to a state dict.
  bool IsStateDict(const std::string& prefix) const { return state_dicts_.contains(prefix); }
  // Returns the indices of all tensors, in the order in which they were stored. The list is empty
  // if the source records no nesting.
  const std::vector<size_t>& order() const { return order_; }

 private:
  std::set<std::string> all_;
  std::set<std::string> state_dicts_;
  std::vector<std::string> of_tensor_;
  std::vector<size_t> order_;
};

}  // namespace shardkeep
