#include "ckpt/digest/crc_copy.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include <isa-l/crc64.h>

#include "ckpt/digest/polynomial.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace shardkeep {

#if defined(__x86_64__)

namespace {

constexpr int64_t kStride = 128;

uint64_t IsalCrc(const std::byte* data, int64_t size, uint64_t before) {
  return crc64_ecma_refl(before, reinterpret_cast<const unsigned char*>(data), size);
}

// 128 bytes that have the same remainder as all that was folded into them.
struct Folded {
  __m256i a, b, c, d;
};

[[gnu::target("avx2")]] inline __m256i Load(const std::byte* data) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data));
}

// Moves each 16 bytes on by one stride, and adds what lies there. A carry-less product of reflected
// polynomials comes out one place too high, which the factors make up for.
[[gnu::target("avx2,vpclmulqdq")]] inline __m256i Fold(__m256i sum, const std::byte* next) {
  constexpr auto kForFirst = static_cast<int64_t>(polynomial::PowerOfX(8 * kStride + 63));
  constexpr auto kForSecond = static_cast<int64_t>(polynomial::PowerOfX(8 * kStride - 1));
  const __m256i factors = _mm256_setr_epi64x(kForFirst, kForSecond, kForFirst, kForSecond);
  return _mm256_xor_si256(
      _mm256_xor_si256(_mm256_clmulepi64_epi128(sum, factors, 0x00), Load(next)),
      _mm256_clmulepi64_epi128(sum, factors, 0x11));
}

[[gnu::target("avx2,vpclmulqdq")]] inline Folded FoldStride(Folded sum, const std::byte* next) {
  // The processor's own prefetcher stops at the end of each page. A prefetch never faults.
  constexpr int64_t kAhead = 2048;
  __builtin_prefetch(next + kAhead);
  __builtin_prefetch(next + kAhead + 64);
  return {Fold(sum.a, next), Fold(sum.b, next + 32), Fold(sum.c, next + 64),
          Fold(sum.d, next + 96)};
}

// Copies one stride with non-temporal stores to whole cache lines, and does all loads first. On
// Intel's Ice Lake a load stalls if a line that is only partly streamed has its offset within a
// page, and then the copy runs at a twentieth of its speed. A large block from malloc, 16 bytes
// ahead of the file, would meet that at every load.
[[gnu::target("avx2")]] inline void StreamStride(ByteCopy& copy) {
  const Folded bytes = {Load(copy.from), Load(copy.from + 32), Load(copy.from + 64),
                        Load(copy.from + 96)};
  auto* to = reinterpret_cast<__m256i*>(copy.to);
  _mm256_stream_si256(to, bytes.a);
  _mm256_stream_si256(to + 1, bytes.b);
  _mm256_stream_si256(to + 2, bytes.c);
  _mm256_stream_si256(to + 3, bytes.d);
  copy = {copy.from + kStride, copy.to + kStride, copy.size - kStride};
}

// Copies the `size` bytes at one end of a copy, 16 at a time. Where the next copy continues this
// one, the two ends still fill whole cache lines between them.
[[gnu::target("avx2")]] inline void StreamOut(ByteCopy& copy, int64_t size) {
  for (int64_t at = 0; at < size; at += 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(copy.to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(copy.from + at)));
  }
  copy = {copy.from + size, copy.to + size, copy.size - size};
}

void CopyPlainly(ByteCopy& copy, int64_t size) {
  if (size > 0) std::memcpy(copy.to, copy.from, size);
  copy = {copy.from + size, copy.to + size, copy.size - size};
}

[[gnu::target("avx2,vpclmulqdq")]] uint64_t FoldAndCopy(ByteSpan data, uint64_t before,
                                                        std::span<const ByteCopy> copies) {
  const std::byte* next = data.data();
  const std::byte* const end = next + RoundDown(std::ssize(data), kStride);
  const __m256i start = _mm256_setr_epi64x(static_cast<int64_t>(~before), 0, 0, 0);
  Folded sum = {_mm256_xor_si256(Load(next), start), Load(next + 32), Load(next + 64),
                Load(next + 96)};
  next += kStride;

  for (ByteCopy copy : copies) {
    CopyPlainly(copy, std::min(copy.size, -reinterpret_cast<intptr_t>(copy.to) & 15));
    StreamOut(copy, std::min(RoundDown(copy.size, 16), -reinterpret_cast<intptr_t>(copy.to) & 63));
    for (; next != end && next < copy.from; next += kStride) sum = FoldStride(sum, next);
    for (; copy.size >= kStride && next != end; next += kStride) {
      sum = FoldStride(sum, next);
      StreamStride(copy);
    }
    StreamOut(copy, RoundDown(copy.size, 16));
    CopyPlainly(copy, copy.size);
  }
  for (; next != end; next += kStride) sum = FoldStride(sum, next);

  alignas(32) std::array<std::byte, kStride> folded = {};
  auto* lanes = reinterpret_cast<__m256i*>(folded.data());
  lanes[0] = sum.a;
  lanes[1] = sum.b;
  lanes[2] = sum.c;
  lanes[3] = sum.d;
  return IsalCrc(end, std::ssize(data) % kStride, IsalCrc(folded.data(), kStride, ~uint64_t{0}));
}

}  // namespace

bool HasWideCrc() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq"); }

bool PrefersWideCrc() { return HasWideCrc() && !__builtin_cpu_supports("avx512f"); }

uint64_t WideCrc64(ByteSpan data, uint64_t before, std::span<const ByteCopy> copies) {
  if (std::ssize(data) >= kStride) return FoldAndCopy(data, before, copies);
  for (ByteCopy copy : copies) CopyPlainly(copy, copy.size);
  return IsalCrc(data.data(), std::ssize(data), before);
}

void FinishCopies() { _mm_sfence(); }

#else

bool HasWideCrc() { return false; }
bool PrefersWideCrc() { return false; }
void FinishCopies() {}

uint64_t WideCrc64(ByteSpan, uint64_t, std::span<const ByteCopy>) {
  throw std::logic_error("this processor has no wide CRC");
}

#endif

}  // namespace shardkeep
