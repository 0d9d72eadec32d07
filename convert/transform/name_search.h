// Tells whether a pattern or a prefix applies to any name of a Source, so that a command can tell
// the user about one that is mistyped.
#pragma once

#include <span>
#include <string>

#include "ckpt/model/source.h"

namespace shardkeep {

// Returns whether `name` matches any of the globs in `patterns`, as Filter judges it. A pattern for
// a value also matches the names under which its replicas and each rank's own copy are stored.
bool MatchesAnyCopy(std::span<const std::string> patterns, const std::string& name);

// Returns whether `pattern` matches a tensor, an object or an unreadable entry of `source`.
bool HasMatch(const Source& source, const std::string& pattern);

// Returns whether Rename would find a name in `source` that starts with `prefix`.
bool HasPrefix(const Source& source, const std::string& prefix);

}  // namespace shardkeep
