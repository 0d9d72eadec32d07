#include "train/cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "ckpt/base/bytes.h"

// clang has this header only with its sanitizers' libraries.
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) static_cast<void>(0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) static_cast<void>(0)
#endif

namespace shardkeep::train {
namespace {

constexpr int64_t kPage = 64 * kKiB;  // The largest that Linux has as its ordinary size.
constexpr int64_t kHugePage = 2 * kMiB;
constexpr int64_t kMostBytes = int64_t{1} << 62;
constexpr std::align_val_t kAlignment{256};

}  // namespace

void* AllocateHost(int64_t size_bytes) {
  if (size_bytes < 0 || size_bytes > kMostBytes) throw std::bad_alloc();
  if (size_bytes < kHugePage) {
    return std::memset(operator new(size_bytes, kAlignment), 0, size_bytes);
  }
  const int64_t kept = RoundUp(size_bytes, kPage);
  void* mapping =
      mmap(nullptr, kept + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  const auto address = reinterpret_cast<intptr_t>(mapping);
  const int64_t before = RoundUp(address, kHugePage) - address;
  std::byte* data = static_cast<std::byte*>(mapping) + before;
  if (before > 0) munmap(mapping, before);
  munmap(data + kept, kHugePage - before);
  madvise(data, kept, MADV_HUGEPAGE);
  return data;
}

void FreeHost(void* data, int64_t size_bytes) {
  if (size_bytes < kHugePage) {
    operator delete(data, kAlignment);
  } else {
    ASAN_UNPOISON_MEMORY_REGION(data, size_bytes);
    munmap(data, RoundUp(size_bytes, kPage));
  }
}

Scratch::~Scratch() {
  for (const Block& block : blocks_) FreeHost(block.data, block.size_bytes);
}

void* Scratch::TakeBytes(int64_t size_bytes) {
  if (taken_ == blocks_.size()) blocks_.emplace_back();
  Block& block = blocks_[taken_++];
  if (block.data == nullptr || block.size_bytes < size_bytes) {
    FreeHost(block.data, block.size_bytes);
    block = {};  // The next line may throw.
    block = {AllocateHost(size_bytes), size_bytes};
  }
  // An overrun must not hide in what an earlier, larger use has left.
  ASAN_POISON_MEMORY_REGION(block.data, std::min(block.size_bytes, size_bytes + 4 * kKiB));
  ASAN_UNPOISON_MEMORY_REGION(block.data, size_bytes);
  return block.data;
}

float* Scratch::TakeZeros(int64_t count) {
  float* zeros = Take(count);
  std::fill_n(zeros, count, 0.0F);
  return zeros;
}

}  // namespace shardkeep::train
