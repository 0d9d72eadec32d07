#include "ckpt/memory/streaming_copy.h"

#include <algorithm>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "ckpt/base/bytes.h"

namespace shardkeep {

#ifdef __x86_64__
namespace {

[[gnu::target("avx")]] void StreamLines(const std::byte* from, std::byte* to, int64_t size) {
  for (int64_t at = 0; at < size; at += kCacheLineBytes) {
    const auto* source = reinterpret_cast<const __m256i*>(from + at);
    auto* target = reinterpret_cast<__m256i*>(to + at);
    const __m256i low = _mm256_loadu_si256(source);
    const __m256i high = _mm256_loadu_si256(source + 1);
    _mm256_stream_si256(target, low);
    _mm256_stream_si256(target + 1, high);
  }
}

}  // namespace

void StreamingCopy(const std::byte* from, std::byte* to, int64_t size) {
  static const bool has_avx = __builtin_cpu_supports("avx");
  const auto address = reinterpret_cast<intptr_t>(to);
  const int64_t head = has_avx ? std::min(size, RoundUp(address, kCacheLineBytes) - address) : size;
  const int64_t body = RoundDown(size - head, kCacheLineBytes);
  std::memcpy(to, from, head);
  if (body > 0) StreamLines(from + head, to + head, body);
  std::memcpy(to + head + body, from + head + body, size - head - body);
}

void FinishStreamingCopies() { _mm_sfence(); }
#else
void StreamingCopy(const std::byte* from, std::byte* to, int64_t size) {
  std::memcpy(to, from, size);
}

void FinishStreamingCopies() {}
#endif

}  // namespace shardkeep
