#include "ckpt/native/removal.h"

#include "ckpt/base/error.h"
#include "ckpt/base/random_id.h"
#include "ckpt/format/file_names.h"
#include "ckpt/io/path.h"
#include "ckpt/native/commit.h"

namespace shardkeep {
namespace {

void Retire(FileSystem& fs, const std::string& path, const std::string& tombstone) {
  try {
    fs.Rename(path, tombstone, RenameMode::kReplace);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kNotFound) return;
    if (error.kind() != ErrorKind::kNoSpace) throw;
    fs.Remove(path);
  }
}

}  // namespace

void RemoveCheckpoint(FileSystem& fs, const std::string& directory) {
  // Shards alone would pass for a checkpoint that has lost its manifest. So the manifest becomes
  // the pending file of a save that never was, and that goes last.
  const std::string tombstone = JoinPath(directory, PendingName(RandomId()));
  try {
    for (const std::string& name : fs.List(directory)) {
      if (name == kManifestName || ParsePendingName(name)) {
        Retire(fs, JoinPath(directory, name), tombstone);
      }
    }
    RemoveOrphanedShards(fs, directory);
    fs.SyncDirectory(directory);
    fs.Remove(tombstone);
    if (fs.List(directory).empty()) fs.Remove(directory);
  } catch (const Error& error) {
    // Another process has removed it meanwhile.
    if (error.kind() != ErrorKind::kNotFound) throw;
  }
}

}  // namespace shardkeep
