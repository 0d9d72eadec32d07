// Which names of a checkpoint belong to an optimizer. This is a part of ModelView.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "ckpt/model/source.h"

namespace shardkeep {

struct StateEntry {
  enum class Kind : uint8_t {
    kOfParameter,  // `key` is what the optimizer keeps for `parameter`, such as "exp_avg".
    kOfGroups,     // `key` is what follows "param_groups.", and is empty for the whole list.
    kOfOptimizer,  // `key` is what follows the root, such as "step" or "loss_scaler".
  };

  Kind kind = Kind::kOfOptimizer;
  std::string root;       // The optimizer's own prefix, such as "optimizer.".
  std::string parameter;  // Its name or its number, as the optimizer knows it.
  std::string key;
};

// By the name of a tensor, an object or an entry that cannot be read.
using StateEntries = std::map<std::string, StateEntry, std::less<>>;

// Returns whether a word of `name` is a key that optimizers give their moments, such as "exp_avg".
bool HasMomentKey(std::string_view name);

// Knows <root>.<key>.<parameter>, PyTorch's <root>.state.<parameter>.<key> and Megatron's
// <root>.state.<key>.<parameter>. A root is an optimizer's if it has parameter groups, if it was a
// container of its own with an optimizer's name, or if what it holds pairs with the weights.
StateEntries FindStateEntries(const Source& source);

}  // namespace shardkeep
