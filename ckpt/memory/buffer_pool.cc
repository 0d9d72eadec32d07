#include "ckpt/memory/buffer_pool.h"

#include <utility>

#include "ckpt/memory/pages.h"

namespace shardkeep {

AlignedBuffer::AlignedBuffer(int64_t size_bytes) {
  if (size_bytes > 0) bytes_ = MutableByteSpan(MapPages(size_bytes), size_bytes);
}

AlignedBuffer::AlignedBuffer(AlignedBuffer&& other) noexcept
    : bytes_(std::exchange(other.bytes_, {})) {}

AlignedBuffer& AlignedBuffer::operator=(AlignedBuffer&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

AlignedBuffer::~AlignedBuffer() {
  if (!bytes_.empty()) UnmapPages(data(), size());
}

BufferPool::Lease::Lease(BufferPool& pool, AlignedBuffer buffer)
    : pool_(&pool), buffer_(std::move(buffer)) {}

BufferPool::Lease::~Lease() {
  if (buffer_.size() == 0) return;
  const std::lock_guard lock(pool_->mutex_);
  pool_->idle_.push_back(std::move(buffer_));
}

BufferPool::Lease BufferPool::Take(int64_t size_bytes) {
  AlignedBuffer buffer;
  {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) {
      idle_.reserve(++created_);  // With this room, returning the buffer cannot throw.
    } else {
      buffer = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (buffer.size() < size_bytes) buffer = AlignedBuffer(size_bytes);
  return {*this, std::move(buffer)};
}

}  // namespace shardkeep
