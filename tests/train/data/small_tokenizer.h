// A tiny tokenizer.json for tests.
#pragma once

#include <string>
#include <string_view>

namespace shardkeep::train {

// Returns a tokenizer.json of GPT-2's kind in which an id below 256 is that byte. `members` are
// added at its end, where they replace those of the same name. `model_members` are added to its
// "model" in the same way.
std::string SmallTokenizer(std::string_view members = "", std::string_view model_members = "");

inline constexpr int kIdOfAaaa = 257;

}  // namespace shardkeep::train
