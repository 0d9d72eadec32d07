// Choosing and changing the names of tensors and objects.
#pragma once

#include <span>
#include <string>

#include "ckpt/model/tensor.h"

namespace shardkeep {

// As fnmatch, where '*' also matches dots and slashes.
bool MatchesGlob(const std::string& pattern, const std::string& name);
bool MatchesAnyGlob(std::span<const std::string> patterns, const std::string& name);

// Applies the first change whose prefix the name has.
std::string WithChangedPrefix(std::string name, std::span<const PrefixChange> changes);

}  // namespace shardkeep
