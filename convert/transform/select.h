// Transforms that choose among the tensors and objects of a Source, or rename them. Each returns a
// new Source over the given one, and reads no data until the result is read.
#pragma once

#include <string>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// Says which names Filter keeps. The patterns are shell-style globs, as for fnmatch(3), and each
// must match a whole name, as "model.*.bias" does. A pattern for a value that was saved per rank
// matches the copies of all ranks.
struct Selection {
  // If this is not empty, a name is kept only if it matches one of these patterns.
  std::vector<std::string> include;
  // A name that matches one of these patterns is dropped, even if it matches `include` too.
  std::vector<std::string> exclude;
  // If true, side files such as config.json and the tokenizer's are kept even if they do not match
  // `include`. Only `exclude` drops them then.
  bool keep_files = false;

  // Returns true if there are no patterns, so that every name is kept.
  bool empty() const { return include.empty() && exclude.empty(); }
};

// Returns a Source with only those tensors and objects of `source` that `selection` keeps. An alias
// whose target is dropped keeps its values. A pattern that matches nothing is not an error.
SourcePtr Filter(SourcePtr source, const Selection& selection);

// Returns a Source in which the names of `source` have other prefixes. For each tensor and object,
// the first of `changes` whose `from` starts the name replaces that prefix by its `to`. Side files
// keep their names. Throws Error (kInvalidArgument) if two names would become the same.
SourcePtr Rename(SourcePtr source, const std::vector<PrefixChange>& changes);

}  // namespace shardkeep
