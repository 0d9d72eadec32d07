// PyTorch's optimizers number their parameters. This is the part of ModelView that finds the weight
// for each number.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "convert/model/optimizer_state.h"

namespace shardkeep {

// Returns a name for each parameter number in `optimizer` and its groups, or nothing if it uses
// names already. The names come from the groups' "param_names", or else from the model's order. If
// the source records no order, `usual_order` is used. Throws Error (kInvalidArgument) unless the
// names are certain.
std::optional<std::map<std::string, std::string>> NamesOfNumbers(
    const Source& source, const StateEntries& entries, const ModelWeights& weights,
    const OptimizerState& optimizer, const std::vector<size_t>& usual_order,
    const Context& context);

}  // namespace shardkeep
