#pragma once

#include <functional>
#include <set>
#include <string>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// A hidden directory beside a target, in which an export is written before one rename puts it in
// place. After a kill or a power cut the target is whole, old or new, and the next StagingDirectory
// for that target removes what was left. That also stops an export still running there from
// publishing.
//
// Callers sync the files that they write. One of the three methods below ends the export.
class StagingDirectory {
 public:
  StagingDirectory(FileSystem& fs, const std::string& target);
  StagingDirectory(const StagingDirectory&) = delete;
  StagingDirectory& operator=(const StagingDirectory&) = delete;
  ~StagingDirectory();

  const std::string& directory() const { return directory_; }

  // Fails now if ReplaceDirectory would fail for what this file system lacks.
  void CheckCanReplaceDirectory();

  // Throws Error (kReplaced) if a later export has removed this stage.
  void CheckNotTakenOver() const;

  // The file `name` of the stage becomes the target.
  void PublishFile(const std::string& name, bool replace);

  // The stage becomes the target, which is absent or an empty directory.
  void PublishDirectory();

  // The stage and the target directory are exchanged. The target's entries stay, even those
  // written meanwhile, except those for which `is_replaced` is true. In the subdirectories `merged`
  // each entry is judged likewise, by its path from the target.
  void ReplaceDirectory(const std::function<bool(const std::string& name)>& is_replaced,
                        const std::set<std::string>& merged = {});

 private:
  void MoveIntoPlace(const std::string& staged, RenameMode mode);

  FileSystem& fs_;
  std::string target_;
  std::string directory_;
  bool remove_at_end_ = true;
};

// In one step, `directory` takes the name of `file`, which stands beside it. Throws Error
// (kUnsupported), and leaves both, where the file system cannot do that.
void ReplaceFileByDirectory(FileSystem& fs, const std::string& file, const std::string& directory);

// Removes the stages of earlier exports to `target`.
void RemoveStagingDirectories(FileSystem& fs, const std::string& target);

}  // namespace shardkeep
