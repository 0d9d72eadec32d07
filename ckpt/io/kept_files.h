#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// Carries the entries of a directory that are no part of its checkpoint through the exchange with a
// stage, while other programs may be writing there. Names are relative to the two directories.
class KeptFiles {
 public:
  KeptFiles(FileSystem& fs, std::string target, std::string staging);

  // Before the exchange: mirrors an entry into the stage with hard links, durably but for the
  // stage's own directory. The target then has it at every moment.
  void Mirror(const std::string& name);

  // After the exchange, when the stage holds the old entries. A subdirectory takes its mirror's
  // place again, so that whoever has it open can go on using it.
  void PutBack(const std::string& name);

  // After PutBack: moves into the target whatever was written to the side that is now in the stage.
  // That is durable but for the target's own directory. Returns whether anything moved.
  bool Rescue(const std::string& name);

 private:
  bool IsMirrored(const std::string& name, const FileInfo& info) const;

  FileSystem& fs_;
  std::string target_;
  std::string staging_;
  std::map<std::string, uint64_t> inodes_;  // Of the files as they were linked; 0 for a directory.
};

}  // namespace shardkeep
