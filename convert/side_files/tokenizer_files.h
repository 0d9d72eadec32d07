// Keeps the files of two tokenizers from being mixed. A tokenizer's files belong together, so all
// of them must come from one place.
#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>

namespace shardkeep {

// Returns whether the side files `names` include a tokenizer. Its settings alone count, since a
// tokenizer that works on bytes has no vocabulary.
bool HasTokenizer(std::span<const std::string> names);

// The side files that are already there, and those that arrive to join or replace them.
struct OldAndNewFiles {
  std::span<const std::string> old_names;
  std::span<const std::string> new_names;
  // Messages give these two paths as the origins of the old and the new files.
  std::string old_place;
  std::string new_place;
  // Returns whether a file that both sides have has the same bytes on each.
  std::function<bool(const std::string& name)> is_unchanged;
  // If true, the old files are those of the conversion's source. Otherwise they lie at its target.
  bool is_old_in_source = false;
};

// Returns the old tokenizer files that must go, so that the result is one tokenizer and not a mix.
// Throws Error (kInvalidArgument) if new or changed settings arrive without a vocabulary while
// there is an old vocabulary, since nothing tells whether they are meant for it.
std::set<std::string> ReplacedTokenizerFiles(const OldAndNewFiles& files);

}  // namespace shardkeep
