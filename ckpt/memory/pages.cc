#include "ckpt/memory/pages.h"

#include <sys/mman.h>

#include <new>

namespace shardkeep {
namespace {

constexpr int64_t kLargestOrdinaryPage = 64 * kKiB;

}  // namespace

std::byte* MapPages(int64_t size_bytes) {
  const int64_t kept = RoundUp(size_bytes, kLargestOrdinaryPage);
  const int64_t slack = size_bytes >= kHugePageBytes ? kHugePageBytes : 0;
  void* mapping =
      mmap(nullptr, kept + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  if (slack == 0) return static_cast<std::byte*>(mapping);
  const auto address = reinterpret_cast<intptr_t>(mapping);
  const int64_t before = RoundUp(address, kHugePageBytes) - address;
  std::byte* data = static_cast<std::byte*>(mapping) + before;
  if (before > 0) munmap(mapping, before);
  munmap(data + kept, slack - before);
  madvise(data, kept, MADV_HUGEPAGE);
  return data;
}

void UnmapPages(void* data, int64_t size_bytes) {
  munmap(data, RoundUp(size_bytes, kLargestOrdinaryPage));
}

}  // namespace shardkeep
