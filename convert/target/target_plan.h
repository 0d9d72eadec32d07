// How a conversion will put its result in place.
#pragma once

#include <cstdint>
#include <set>
#include <string>

namespace shardkeep {

struct Target {
  enum class Action : uint8_t {
    kSaveInPlace,  // The native format commits by itself.
    kPublishFile,
    kPublishDirectory,
    kReplaceDirectory,
  };

  std::string path;
  bool overwrite = false;
  Action action = Action::kSaveInPlace;
  // The rest is for kReplaceDirectory. Names are relative to `path`, and may lie in subdirectories.
  std::set<std::string> replaced;     // The entries that go, besides the usual weights.
  std::set<std::string> merged;       // The subdirectories in which only some entries go.
  std::set<std::string> unchanged;    // The files that stay because the export's copies equal them.
  bool has_foreign_manifest = false;  // A file of the user's that only has that name.
};

}  // namespace shardkeep
