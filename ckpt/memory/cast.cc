#include "ckpt/memory/cast.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "ckpt/memory/numeric.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace shardkeep {
namespace {

// Returns the smallest magnitude that rounds to infinity in `dtype`. It lies halfway between the
// largest finite value and the next power of two.
double OverflowFrom(DType dtype) {
  if (dtype == DType::kF16) return 0x1.ffep15;
  if (dtype == DType::kBF16) return 0x1.ffp127;
  return dtype == DType::kF32 ? 0x1.ffffffp127 : HUGE_VAL;
}

#if defined(__x86_64__)

bool HasVectorCasts() {
  unsigned a = 0;
  unsigned b = 0;
  unsigned c = 0;
  unsigned d = 0;
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) != 0 &&
         (c & bit_F16C) != 0;
}

// Loads eight elements as floats, which hold F16, BF16 and F32 exactly.
[[gnu::target("avx2,f16c")]] inline __m256 Widen(DType dtype, const std::byte* from) {
  if (dtype == DType::kF32) return _mm256_loadu_ps(reinterpret_cast<const float*>(from));
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  if (dtype == DType::kF16) return _mm256_cvtph_ps(halves);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

[[gnu::target("avx2,f16c")]] inline __m256 QuietNans(__m256 values) {
  const __m256 nan = _mm256_or_ps(_mm256_and_ps(values, _mm256_set1_ps(-0.0F)),
                                  _mm256_set1_ps(std::numeric_limits<float>::quiet_NaN()));
  return _mm256_blendv_ps(values, nan, _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

[[gnu::target("avx2,f16c")]] inline __m128i RoundToBf16(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_srli_epi32(
      _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF))), 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
}

[[gnu::target("avx2,f16c")]] int64_t CastWithAvx2(DType from_dtype, const std::byte* from,
                                                  DType to_dtype, std::byte* to, int64_t count,
                                                  bool& overflowed) {
  const __m256 infinity = _mm256_set1_ps(HUGE_VALF);
  const __m256 limit = to_dtype == DType::kF32
                           ? infinity
                           : _mm256_set1_ps(static_cast<float>(OverflowFrom(to_dtype)));
  __m256 beyond = _mm256_setzero_ps();
  const int64_t from_step = ByteCount(from_dtype, 8);
  const int64_t to_step = ByteCount(to_dtype, 8);
  for (int64_t left = count / 8; left > 0; --left, from += from_step, to += to_step) {
    const __m256 values = QuietNans(Widen(from_dtype, from));
    const __m256 size = _mm256_andnot_ps(_mm256_set1_ps(-0.0F), values);
    beyond = _mm256_or_ps(beyond, _mm256_and_ps(_mm256_cmp_ps(size, limit, _CMP_GE_OQ),
                                                _mm256_cmp_ps(size, infinity, _CMP_LT_OQ)));
    if (to_dtype == DType::kF32) {
      _mm256_storeu_ps(reinterpret_cast<float*>(to), values);
    } else {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                       to_dtype == DType::kBF16
                           ? RoundToBf16(values)
                           : _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    }
  }
  overflowed = _mm256_movemask_ps(beyond) != 0;
  return count / 8 * 8;
}

#endif

// Converts as many of the first elements as vector instructions can, and returns their number.
int64_t CastVectors([[maybe_unused]] DType from_dtype, [[maybe_unused]] const std::byte* from,
                    [[maybe_unused]] DType to_dtype, [[maybe_unused]] std::byte* to,
                    [[maybe_unused]] int64_t count, [[maybe_unused]] bool& overflowed) {
#if defined(__x86_64__)
  static const bool kAvailable = HasVectorCasts();
  if (kAvailable && from_dtype != DType::kF64 && to_dtype != DType::kF64) {
    return CastWithAvx2(from_dtype, from, to_dtype, to, count, overflowed);
  }
#endif
  return 0;
}

}  // namespace

bool IsCastable(DType dtype) { return IsFloat(dtype) && BitsPerElement(dtype) >= 16; }

bool CastElements(DType from_dtype, const std::byte* from, DType to_dtype, std::byte* to,
                  int64_t count) {
  const int64_t to_size = ByteCount(to_dtype, 1);
  bool overflowed = false;
  for (int64_t i = CastVectors(from_dtype, from, to_dtype, to, count, overflowed); i < count; ++i) {
    auto value = static_cast<double>(ValueOfBits(from_dtype, ElementBits(from_dtype, from, i)));
    if (std::isnan(value)) value = std::copysign(std::numeric_limits<double>::quiet_NaN(), value);
    const uint64_t bits = RoundToBits(to_dtype, value);
    std::memcpy(to + i * to_size, &bits, to_size);
    overflowed |= std::isfinite(value) && std::abs(value) >= OverflowFrom(to_dtype);
  }
  return overflowed;
}

}  // namespace shardkeep
