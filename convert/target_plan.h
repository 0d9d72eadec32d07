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
  std::set<std::string> replaced;     // What kReplaceDirectory drops, besides the usual weights.
  bool has_foreign_manifest = false;  // A file of the user's that only has that name.
};

}  // namespace shardkeep
