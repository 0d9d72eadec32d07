// A tokenizer's files belong together, so all of them come from one place.
#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>

namespace shardkeep {

// True if the side files `names` include a tokenizer. One that works on bytes has only settings.
bool HasTokenizer(std::span<const std::string> names);

// The side files that are already there, and those that arrive to join or replace them.
struct OldAndNewFiles {
  std::span<const std::string> old_names;
  std::span<const std::string> new_names;
  std::string old_place;  // For messages.
  std::string new_place;
  std::function<bool(const std::string& name)> is_unchanged;  // For a name that both sides have.
  bool is_old_in_source = false;
};

// Returns the old tokenizer files that must go, so that the result is one tokenizer and not a mix.
// Throws Error (kInvalidArgument) if new settings arrive without a vocabulary while there is an old
// one, since nothing tells whether they are meant for it.
std::set<std::string> ReplacedTokenizerFiles(const OldAndNewFiles& files);

}  // namespace shardkeep
