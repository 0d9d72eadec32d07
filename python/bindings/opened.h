// Declares what the bindings for loading, saving and converting share.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "ckpt/model/naming.h"
#include "ckpt/model/source.h"
#include "python/bindings/session.h"

namespace shardkeep::python {

// A Source, with the ranks that opened it. Python knows it as Source.
struct Opened {
  Session session;
  SourcePtr source;
};

// The argument `rename`, as pairs of an old prefix and a new one.
using Renames = std::vector<std::pair<std::string, std::string>>;

inline std::vector<PrefixChange> PrefixChanges(const Renames& renames) {
  std::vector<PrefixChange> changes;
  changes.reserve(renames.size());
  for (const auto& [from, to] : renames) changes.push_back({from, to});
  return changes;
}

}  // namespace shardkeep::python
