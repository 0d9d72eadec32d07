// The ways in which checkpoints name an optimizer's state.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep::deepspeed {

struct OptimizerNames {
  // By parameter, which may be a number, and then by key: the name of a tensor or an object.
  std::map<std::string, std::map<std::string, std::string>> parameters;
  std::optional<std::string> step;  // Of all parameters.
  Value::Items groups;
  Value::Entries wrapper;
  std::vector<std::string> unknown;
  std::set<std::string> all;
};

// Knows optimizer.<key>.<parameter>, PyTorch's <optimizer>.state.<parameter>.<key> and Megatron's
// optimizer.state.<key>.<parameter>. Throws Error (kInvalidArgument) for several optimizers.
OptimizerNames FindOptimizerNames(const Source& source);

// Replaces numbers by the names of `weights`, which stand under `prefix` in the source. Throws
// Error (kInvalidArgument) unless those are certain.
void NameParameters(const Source& source, const std::string& prefix,
                    const std::map<std::string, size_t>& weights, OptimizerNames& optimizer,
                    const Context& context);
// The same, given the weights' usual order for a source that does not record their own.
void NameParameters(const Source& source, const std::string& prefix,
                    const std::map<std::string, size_t>& weights,
                    const std::vector<size_t>& usual_order, OptimizerNames& optimizer,
                    const Context& context);

}  // namespace shardkeep::deepspeed
