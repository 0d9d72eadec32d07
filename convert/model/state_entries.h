// Finds the names in a checkpoint that belong to an optimizer. This is a part of ModelView.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "ckpt/model/source.h"

namespace shardkeep {

// Says what one name of a checkpoint is to its optimizer.
struct StateEntry {
  enum class Kind : uint8_t {
    kOfParameter,  // `key` is what the optimizer keeps for `parameter`, such as "exp_avg".
    kOfGroups,     // `key` is what follows "param_groups.", and is empty for the whole list.
    kOfOptimizer,  // `key` is what follows the root, such as "step" or "loss_scaler".
  };

  Kind kind = Kind::kOfOptimizer;
  std::string root;       // The optimizer's own prefix, such as "optimizer.".
  std::string parameter;  // The parameter's name or number, as the optimizer knows it.
  std::string key;
};

// All that belongs to an optimizer, by the name of the tensor, object or unreadable entry.
using StateEntries = std::map<std::string, StateEntry, std::less<>>;

// Returns whether a word of `name` is a key that optimizers give their moments, such as "exp_avg".
bool HasMomentKey(std::string_view name);

// Returns the entries of `source` that belong to an optimizer. It recognizes
// <root>.<key>.<parameter>, PyTorch's <root>.state.<parameter>.<key> and Megatron's
// <root>.state.<key>.<parameter>. A prefix counts as an optimizer's root if it has parameter
// groups, if it was a container of its own with an optimizer's name, or if what it holds pairs with
// the weights.
StateEntries FindStateEntries(const Source& source);

}  // namespace shardkeep
