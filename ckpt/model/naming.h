// Selects and changes the names of tensors and objects.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ckpt/model/tensor.h"

namespace shardkeep {

// Returns whether `name` matches the fnmatch `pattern`, in which '*' also matches dots and slashes.
bool MatchesGlob(const std::string& pattern, const std::string& name);
bool MatchesAnyGlob(std::span<const std::string> patterns, const std::string& name);

// Returns a pattern for each of `names` that matches that name alone, as the values of a Remedy.
// Returns none if there are more names than a message should list.
std::vector<std::string> ExactPatterns(std::span<const std::string> names);

// Returns `name` with the first matching one of `changes` applied, or unchanged if none matches.
std::string WithChangedPrefix(std::string name, std::span<const PrefixChange> changes);

}  // namespace shardkeep
