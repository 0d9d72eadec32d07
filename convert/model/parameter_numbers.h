// PyTorch's optimizers number their parameters. This is the part of ModelView that names them.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "convert/model/optimizer_state.h"

namespace shardkeep {

// Returns a name for each number in `optimizer` and its groups, or nothing if it has names already.
// Throws Error (kInvalidArgument) unless they are certain.
std::optional<std::map<std::string, std::string>> NamesOfNumbers(
    const Source& source, const StateEntries& entries, const ModelWeights& weights,
    const OptimizerState& optimizer, const std::vector<size_t>& usual_order,
    const Context& context);

}  // namespace shardkeep
