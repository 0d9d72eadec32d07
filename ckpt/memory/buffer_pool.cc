#include "ckpt/memory/buffer_pool.h"

#include <sys/mman.h>

#include <new>
#include <utility>

namespace shardkeep {

AlignedBuffer::AlignedBuffer(int64_t size_bytes) {
  if (size_bytes == 0) return;
  // On huge pages a large request reaches the disk whole, not as hundreds of 4 KiB segments.
  constexpr int64_t kHugePage = 2 * kMiB;
  const bool huge = size_bytes >= kHugePage;
  const size_t mapped = size_bytes + (huge ? kHugePage : 0);
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mapping_ = {static_cast<std::byte*>(start), mapped};
  const auto address = reinterpret_cast<intptr_t>(start);
  bytes_ = mapping_.subspan(huge ? RoundUp(address, kHugePage) - address : 0, size_bytes);
  if (huge) madvise(bytes_.data(), RoundDown(size_bytes, kHugePage), MADV_HUGEPAGE);
}

AlignedBuffer::AlignedBuffer(AlignedBuffer&& other) noexcept
    : mapping_(std::exchange(other.mapping_, {})), bytes_(std::exchange(other.bytes_, {})) {}

AlignedBuffer& AlignedBuffer::operator=(AlignedBuffer&& other) noexcept {
  std::swap(mapping_, other.mapping_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

AlignedBuffer::~AlignedBuffer() {
  if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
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
      idle_.reserve(++created_);  // So that giving it back cannot throw.
    } else {
      buffer = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (buffer.size() < size_bytes) buffer = AlignedBuffer(size_bytes);
  return {*this, std::move(buffer)};
}

}  // namespace shardkeep
