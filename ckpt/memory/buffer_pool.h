// Aligned buffers for I/O, and a pool that reuses them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// Page-aligned memory straight from the kernel, fit for direct I/O. It becomes resident as it is
// touched and is returned to the kernel when destroyed, so limits on memory do not depend on the
// allocator's habits.
class AlignedBuffer {
 public:
  AlignedBuffer() = default;
  // Allocates `size_bytes` of zeros. Throws std::bad_alloc.
  explicit AlignedBuffer(int64_t size_bytes);
  AlignedBuffer(AlignedBuffer&& other) noexcept;
  AlignedBuffer& operator=(AlignedBuffer&& other) noexcept;
  ~AlignedBuffer();

  std::byte* data() const { return bytes_.data(); }
  int64_t size() const { return std::ssize(bytes_); }

 private:
  MutableByteSpan bytes_;
};

// Lends buffers and takes them back, so that streaming pays for page faults once. It holds no more
// buffers than were ever out together. It is safe from any thread, and must outlive its leases.
class BufferPool {
 public:
  class Lease {
   public:
    Lease(Lease&&) noexcept = default;
    Lease& operator=(Lease&&) = delete;
    ~Lease();

    std::byte* data() const { return buffer_.data(); }

   private:
    friend BufferPool;
    Lease(BufferPool& pool, AlignedBuffer buffer);

    BufferPool* pool_;
    AlignedBuffer buffer_;
  };

  // Lends a buffer of at least `size_bytes`, with unspecified contents.
  Lease Take(int64_t size_bytes);

 private:
  std::mutex mutex_;
  std::vector<AlignedBuffer> idle_;
  size_t created_ = 0;
};

}  // namespace shardkeep
