// Which rule file applies to a checkpoint.
#pragma once

#include <optional>
#include <string>

#include "ckpt/io/file_system.h"
#include "ckpt/model/source.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// Those at `rules_path`, or else the built-in ones for the model type in the source's
// configuration.
std::optional<Rules> FindRules(const Source& source, const std::string& rules_path, FileSystem& fs);

// Throws Error (kInvalidArgument), with advice, for a layout that needs rules where there are none.
[[noreturn]] void FailWithoutRules(const Source& source);

}  // namespace shardkeep
