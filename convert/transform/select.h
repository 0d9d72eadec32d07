// Lazy transforms that change which names a Source has.
#pragma once

#include <string>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// fnmatch patterns. A name is selected if `include` is empty or has a match, and `exclude` has
// none.
struct Selection {
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  // Configuration and tokenizer files need no `include` pattern; only `exclude` drops them.
  bool keep_files = false;

  bool empty() const { return include.empty() && exclude.empty(); }
};

// The selected tensors and objects.
SourcePtr Filter(SourcePtr source, const Selection& selection);

// True if a tensor or an object has a name that matches.
bool HasMatch(const Source& source, const std::string& pattern);

// Applies to each tensor and object the first change whose prefix it has. Files keep their names.
// Throws Error (kInvalidArgument) if two names become one.
SourcePtr Rename(SourcePtr source, const std::vector<PrefixChange>& changes);

// True if Rename would find a name with this prefix.
bool HasPrefix(const Source& source, const std::string& prefix);

}  // namespace shardkeep
