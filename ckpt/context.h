#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/base/error.h"
#include "ckpt/dist/communicator.h"
#include "ckpt/dist/group.h"
#include "ckpt/io/file_system.h"

namespace shardkeep {

// Where and with what an operation runs. The default is one process on the local file system.
struct Context {
  Communicator* communicator = nullptr;  // Borrowed. Null means this process alone.
  FileSystem* file_system = nullptr;     // Borrowed, by a Source for as long as it lives.
  int threads = 0;                       // Per rank; 0 chooses.
  // The longest that a rank waits for the others, who may still be writing.
  Timeout timeout = std::chrono::minutes(30);
  ProgressCallback progress;
  // Gets what the user should know although nothing failed. By default it goes to standard error.
  std::function<void(const shardkeep::Note&)> on_note;

  FileSystem& fs() const { return file_system != nullptr ? *file_system : LocalFileSystem(); }
  Group group() const {
    return {communicator != nullptr ? *communicator : SingleProcess(), timeout};
  }
  int thread_count() const;

  // These pass a note to `on_note`. They do so on rank 0 alone, so that a note that all ranks reach
  // appears once.
  void Report(const shardkeep::Note& note) const;
  void Note(std::string message, std::vector<Remedy> remedies = {}) const;
  void Warn(std::string message, std::vector<Remedy> remedies = {}) const;
};

}  // namespace shardkeep
