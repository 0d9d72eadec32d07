// How a conversion will put its result in place.
#pragma once

#include <cstdint>
#include <set>
#include <string>

namespace shardkeep {

// The destination of a conversion, as ExamineTarget has found it.
struct Target {
  enum class Action : uint8_t {
    kSaveInPlace,  // The native format writes into the path itself, and commits there.
    // The one file in the staging directory is moved to the path.
    kPublishFile,
    // The staging directory is moved to the path, where there is no checkpoint yet.
    kPublishDirectory,
    // The staging directory replaces the old directory, and takes over the entries that stay.
    kReplaceDirectory,
  };

  std::string path;
  bool overwrite = false;
  Action action = Action::kSaveInPlace;
  // The remaining fields apply only to kReplaceDirectory. Their names are relative to `path`, and
  // may lie in subdirectories.
  //
  // The entries to delete, besides native files and weights under their usual names.
  std::set<std::string> replaced;
  std::set<std::string> merged;     // The subdirectories in which only some entries are deleted.
  std::set<std::string> unchanged;  // The files that stay because the export's copies equal them.
  // If true, a file of the user's has the name of a native manifest, and it stays.
  bool has_foreign_manifest = false;
};

}  // namespace shardkeep
