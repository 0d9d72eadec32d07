// Limits the number of files that a reader has open.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// Opens numbered files on demand and keeps the most recent few open, so that a checkpoint of
// thousands of files can be read within a small limit on descriptors. A file is not opened again
// while anyone still holds it. It is safe from any thread.
class FileCache {
 public:
  using Opener = std::function<std::unique_ptr<ReadableFile>(size_t file)>;

  // While a Visit exists, the first `most_files` files that its thread gets from any FileCache stay
  // open, however many files other threads go through meanwhile.
  class Visit {
   public:
    explicit Visit(size_t most_files);
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit();

   private:
    friend FileCache;

    size_t most_files_;
    Visit* outer_;
    std::vector<std::shared_ptr<const ReadableFile>> files_;
  };

  explicit FileCache(Opener open);
  FileCache(const FileCache&) = delete;
  FileCache& operator=(const FileCache&) = delete;
  ~FileCache();

  std::shared_ptr<const ReadableFile> Get(size_t file);

 private:
  struct Slot {
    std::mutex mutex;  // The mutex is held while the file is being opened.
    std::weak_ptr<const ReadableFile> file;
  };

  std::shared_ptr<const ReadableFile> FindOrOpen(size_t file);

  Opener open_;
  size_t capacity_;
  std::mutex mutex_;  // The mutex guards the two containers.
  std::map<size_t, Slot> slots_;
  // The files that are kept open, the most recently used first.
  std::list<std::shared_ptr<const ReadableFile>> recent_;
};

}  // namespace shardkeep
