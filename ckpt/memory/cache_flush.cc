#include "ckpt/memory/cache_flush.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

#include "ckpt/memory/streaming_copy.h"

namespace shardkeep {

#ifdef __x86_64__
namespace {

bool IsGuestOnAmd() {
  constexpr unsigned kHypervisorBit = 1U << 31;
  unsigned a = 0;
  unsigned b = 0;
  unsigned c = 0;
  unsigned d = 0;
  return __builtin_cpu_is("amd") && __get_cpuid(1, &a, &b, &c, &d) != 0 &&
         (c & kHypervisorBit) != 0 && __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 &&
         (b & bit_CLFLUSHOPT) != 0;
}

[[gnu::target("clflushopt")]] void FlushLines(MutableByteSpan buffer) {
  for (size_t at = 0; at < buffer.size(); at += kCacheLineBytes) _mm_clflushopt(&buffer[at]);
}

}  // namespace

void YieldCacheLines(MutableByteSpan buffer) {
  static const bool kIsWorthIt = IsGuestOnAmd();
  if (kIsWorthIt) FlushLines(buffer);
}
#else
void YieldCacheLines(MutableByteSpan /*buffer*/) {}
#endif

}  // namespace shardkeep
