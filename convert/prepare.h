// The steps of a conversion that come before the target's files are laid out.
#pragma once

#include <optional>

#include "convert/convert.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// `original` with the given configuration, filtered, renamed, translated and cast.
SourcePtr Prepare(const SourcePtr& original, Format format, const ConvertOptions& options,
                  const Context& context);
// The same for the native format.
SourcePtr Prepare(SourcePtr source, const ConvertOptions& options, const Context& context);

// Those at `rules_path`, or else the built-in ones for the model type in the source's
// configuration.
std::optional<Rules> FindRules(const Source& source, const std::string& rules_path, FileSystem& fs);

// Throws Error (kInvalidArgument), with advice, for a layout that needs rules where there are none.
[[noreturn]] void FailWithoutRules(const Source& source);

}  // namespace shardkeep
