#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "train/strategy/model.h"

namespace shardkeep::train {

// Collective. The model that the text of a config.json describes, and its `checkpoint`, which may
// be null. `dropout` replaces each rate that its family has. Throws Error, naming `origin`, for a
// family or an option that is not supported. Keys that are not known get a note.
std::unique_ptr<Architecture> ReadArchitecture(std::string_view config_text,
                                               const std::string& origin, const Source* checkpoint,
                                               std::optional<float> dropout,
                                               const Context& context);

}  // namespace shardkeep::train
