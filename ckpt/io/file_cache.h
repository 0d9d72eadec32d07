// Limits the number of files that a reader has open.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// Opens numbered files on demand and keeps the most recent few open, so that a checkpoint of
// thousands of files can be read within a small limit on descriptors. It is safe from any thread.
class FileCache {
 public:
  using Opener = std::function<std::unique_ptr<ReadableFile>(size_t file)>;

  explicit FileCache(Opener open) : open_(std::move(open)) {}

  std::shared_ptr<const ReadableFile> Get(size_t file);

 private:
  Opener open_;
  std::mutex mutex_;
  // The open files, the most recently used first.
  std::list<std::pair<size_t, std::shared_ptr<const ReadableFile>>> recent_;
};

}  // namespace shardkeep
