// The weights of another model of the same configuration, as evidence of what a model must have.
#pragma once

#include <optional>
#include <string>

#include "ckpt/context.h"
#include "convert/expected/weight_list.h"

namespace shardkeep {

// Returns the names and shapes of the weights that lie in `directory`, or only their names if just
// their index does. Returns nothing if it is no directory, holds neither, or holds `source` itself,
// which proves nothing. Reads no tensor.
std::optional<WeightList> ReadReference(const std::string& directory, const Source& source,
                                        const Context& context);

// Returns the weights of `model`, which was read from a Hugging Face directory.
WeightList ReferenceOf(const SourcePtr& model);

}  // namespace shardkeep
