// Writes a file with direct I/O from several threads.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "ckpt/io/file_system.h"
#include "ckpt/memory/buffer_pool.h"

namespace shardkeep {

// This size is large enough for a disk to reach its speed, and small enough to stay in the
// processor's cache.
inline constexpr int64_t kDefaultSegmentBytes = 4 * kMiB;

// Writes a new file of known size with direct I/O, from unaligned parts that come in any order and
// from any thread. The file is divided into segments. Each gets a buffer when first touched, and is
// written by the thread that completes it, so several threads keep several writes in flight. Memory
// is one buffer per incomplete segment: callers bound it by filling roughly in order.
class SegmentWriter {
 public:
  // Creates the file at `path`. `segment_bytes` must be a multiple of kDirectAlignment.
  SegmentWriter(FileSystem& fs, const std::string& path, int64_t size_bytes, int64_t segment_bytes,
                BufferPool& buffers);

  using Filler = std::function<void(int64_t offset, MutableByteSpan out)>;

  // Calls `fill` to produce the bytes of `range`, in ascending parts. Over all calls, each byte of
  // the file must be given exactly once.
  void Fill(Range range, const Filler& fill);
  void Write(int64_t offset, ByteSpan data);

  // Syncs and closes the file. Without this, its contents are unspecified.
  void Finish();

 private:
  struct Segment {
    BufferPool::Lease buffer;
    int64_t missing_bytes;
  };

  Range SegmentRange(int64_t index) const;
  std::byte* Open(int64_t index);
  void Credit(int64_t index, int64_t bytes);

  std::unique_ptr<WritableFile> file_;
  int64_t size_bytes_;
  int64_t segment_bytes_;
  BufferPool& buffers_;

  std::mutex mutex_;
  std::map<int64_t, Segment> open_;
  int64_t completed_ = 0;
};

}  // namespace shardkeep
