// Turns a config.json into an Architecture, for the model families that the trainer supports.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "train/strategy/model.h"

namespace shardkeep::train {

// Returns the model that `config_text`, the contents of a config.json, describes. `checkpoint` is
// the model's checkpoint, or null. If `dropout` is given, it replaces each of the model's dropout
// rates. Throws Error, naming `origin`, for a family or an option that is not supported, and warns
// of keys that it does not know. All ranks must call this together.
std::unique_ptr<Architecture> ReadArchitecture(std::string_view config_text,
                                               const std::string& origin, const Source* checkpoint,
                                               std::optional<float> dropout,
                                               const Context& context);

}  // namespace shardkeep::train
