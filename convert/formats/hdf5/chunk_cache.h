// Caches the decompressed chunks of HDF5 datasets, in memory or in a temporary file.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// Returns a pointer to the range `bytes` of a decoded chunk. It may point into `scratch`.
using ChunkView = std::function<const std::byte*(Range bytes, std::string& scratch)>;

// Keeps each decoded chunk from the first read of a part of it until all of it has been read, so
// that a pass over a dataset decodes it once. When the cache is full, it drops the oldest chunk. It
// is safe to use from any thread.
class ChunkCache {
 public:
  enum class Medium : uint8_t { kMemory, kTemporaryFile };

  struct Request {
    int64_t key = 0;
    int64_t elements = 0;  // The number of the chunk's elements that lie inside the dataset.
    int64_t wanted = 0;    // The number of elements that this request reads.
    // Decodes the chunk, and passes the result to the function that it is given.
    std::function<void(const std::function<void(ByteSpan)>&)> decode;
    std::function<void(const ChunkView&)> use;
  };

  // Each chunk counts against `capacity_bytes` with its size rounded up to whole pages.
  ChunkCache(Medium medium, int64_t capacity_bytes);
  ~ChunkCache();

  // Raises the capacity to `extra_bytes` more than the constructor set, unless it is higher
  // already.
  void Grow(int64_t extra_bytes);

  // Calls `request.use` with the chunk, which it decodes if it is not cached, and returns true. If
  // another thread is decoding the chunk and `wait` is false, returns false at once.
  bool Serve(const Request& request, bool wait);

 private:
  class TemporaryFile;

  struct Entry {
    std::shared_ptr<const ChunkView> view;  // The view is null while the chunk is being decoded.
    int64_t unread = 0;
    int64_t size_bytes = 0;
    std::list<int64_t>::iterator age;
  };

  void Decode(const Request& request);
  std::shared_ptr<const ChunkView> Keep(ByteSpan chunk);
  void Admit(const Request& request, ByteSpan chunk);
  void Drop(int64_t key);

  Medium medium_;
  int64_t capacity_bytes_;
  std::unique_ptr<TemporaryFile> file_;  // It must outlive `entries_`, whose views refer to it.

  std::mutex mutex_;
  std::condition_variable decoded_;
  std::map<int64_t, Entry> entries_;
  std::list<int64_t> by_age_;  // The keys of the decoded chunks, oldest first.
  int64_t size_bytes_ = 0;
  int64_t extra_bytes_ = 0;
};

}  // namespace shardkeep
