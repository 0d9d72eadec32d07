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

// Gives a range of a decoded chunk. The result may lie in `scratch`.
using ChunkView = std::function<const std::byte*(Range bytes, std::string& scratch)>;

// Keeps each decoded chunk from the first read of a part of it until all of it has been read, so
// that a pass decodes it once. When full, it drops the oldest. Safe from any thread.
class ChunkCache {
 public:
  enum class Medium : uint8_t { kMemory, kTemporaryFile };

  struct Request {
    int64_t key = 0;
    int64_t elements = 0;  // That can be read of the chunk.
    int64_t wanted = 0;    // Of those, by this request.
    // Passes the decoded chunk to its argument.
    std::function<void(const std::function<void(ByteSpan)>&)> decode;
    std::function<void(const ChunkView&)> use;
  };

  // A chunk counts as whole pages.
  ChunkCache(Medium medium, int64_t capacity_bytes);
  ~ChunkCache();

  // Raises the capacity to `extra_bytes` above the first, unless it is higher already.
  void Grow(int64_t extra_bytes);

  // Unless told to `wait`, returns false if another thread is decoding the chunk.
  bool Serve(const Request& request, bool wait);

 private:
  class TemporaryFile;

  struct Entry {
    std::shared_ptr<const ChunkView> view;  // Null while it is being decoded.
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
  std::unique_ptr<TemporaryFile> file_;  // Outlives the entries.

  std::mutex mutex_;
  std::condition_variable decoded_;
  std::map<int64_t, Entry> entries_;
  std::list<int64_t> by_age_;  // The keys of the decoded ones, oldest first.
  int64_t size_bytes_ = 0;
  int64_t extra_bytes_ = 0;
};

}  // namespace shardkeep
