// Words the library's advice with the command's flags.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "apps/command.h"
#include "ckpt/base/error.h"

namespace shardkeep {

// Returns what to type for `remedy`, such as "add --exclude 'optimizer.*'", for a command that has
// these `arguments`. Returns nothing if the command lacks one of the flags. A remedy with
// `needs_conversion` ignores `arguments`, and is always worded with the flags of 'shardkeep
// convert'.
std::optional<std::string> FlagWording(const Remedy& remedy, std::span<const Argument> arguments);

}  // namespace shardkeep
