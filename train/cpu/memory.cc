#include "train/cpu/memory.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "ckpt/base/bytes.h"
#include "ckpt/memory/pages.h"

// clang has this header only with its sanitizers' libraries.
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) static_cast<void>(0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) static_cast<void>(0)
#endif

namespace shardkeep::train {
namespace {

constexpr int64_t kMostBytes = int64_t{1} << 62;
constexpr std::align_val_t kAlignment{256};

}  // namespace

void* AllocateHost(int64_t size_bytes) {
  if (size_bytes < 0 || size_bytes > kMostBytes) throw std::bad_alloc();
  if (size_bytes < kHugePageBytes) {
    return std::memset(operator new(size_bytes, kAlignment), 0, size_bytes);
  }
  return MapPages(size_bytes);
}

void FreeHost(void* data, int64_t size_bytes) {
  if (size_bytes < kHugePageBytes) {
    operator delete(data, kAlignment);
  } else {
    ASAN_UNPOISON_MEMORY_REGION(data, size_bytes);
    UnmapPages(data, size_bytes);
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
    block = {};  // The allocation may throw, and the destructor must not free the old block again.
    block = {AllocateHost(size_bytes), size_bytes};
  }
  // Poisoning lets the sanitizer see an overrun into memory that an earlier, larger use has left.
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
