// Lists the weights of a reference model, which is another model with the same configuration. An
// export is checked against that list for missing and misshapen weights.
#pragma once

#include <optional>
#include <string>

#include "ckpt/context.h"
#include "convert/expected/weight_list.h"

namespace shardkeep {

// Returns the names and shapes of the weights of the Hugging Face model in `directory`, or only
// their names if just the index is there. Returns nothing if `directory` is no such model, or if it
// holds `source` itself, which would prove nothing. No tensor is read.
std::optional<WeightList> ReadReference(const std::string& directory, const Source& source,
                                        const Context& context);

// Returns the weights of `model`, which was read from a Hugging Face directory.
WeightList ReferenceOf(const SourcePtr& model);

}  // namespace shardkeep
