// Choosing and changing the names of tensors and objects.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ckpt/model/tensor.h"

namespace shardkeep {

// As fnmatch, where '*' also matches dots and slashes.
bool MatchesGlob(const std::string& pattern, const std::string& name);
bool MatchesAnyGlob(std::span<const std::string> patterns, const std::string& name);

// Returns a pattern for each of `names` that matches that name alone, as the values of a Remedy.
// Returns none if there are more names than a message should list.
std::vector<std::string> ExactPatterns(std::span<const std::string> names);

// Applies the first change whose prefix the name has.
std::string WithChangedPrefix(std::string name, std::span<const PrefixChange> changes);

}  // namespace shardkeep
