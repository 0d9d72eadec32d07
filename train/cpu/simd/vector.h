// Vector types as wide as the instruction set that this file is compiled for, and their basic
// operations.
//
// Everything in simd/ is in a namespace named for that set, and calls no inline function from
// outside it. The linker keeps one copy of such a function, and might keep the one that needs AVX2.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include <cstdint>

#define SHARDKEEP_INLINE __attribute__((always_inline))

namespace shardkeep::train::SHARDKEEP_ISA {

#if defined(__AVX2__)
inline constexpr int64_t kLanes = 8;
#else
inline constexpr int64_t kLanes = 4;
#endif

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Halves [[gnu::vector_size(2 * kLanes)]] = uint16_t;

inline constexpr float kInfinity = __builtin_inff();

constexpr int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }

inline Words Bits(Floats x) { return __builtin_bit_cast(Words, x); }
inline Floats FromBits(Words x) { return __builtin_bit_cast(Floats, x); }

// Returns a vector with `x` in every lane. Subtracting zero keeps every value, even -0, so it
// compiles to nothing.
inline Floats Splat(float x) { return x - Floats{}; }

// Max and Min both return `b` in a lane where either argument is NaN.
inline Floats Max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats Min(Floats a, Floats b) { return a < b ? a : b; }

#if defined(__AVX2__)

inline Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats MulAdd(Floats a, Floats b, Floats c) { return Fma(a, b, c); }
inline Floats Sqrt(Floats x) { return _mm256_sqrt_ps(x); }

inline Words Extend(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }

// Narrows each lane of `x` to 16 bits. Every value must fit.
inline Halves Shorten(Words x) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                 _mm256_extracti128_si256(__m256i(x), 1)));
}

inline Words MulHigh(Words x, uint32_t factor) {
  const auto factors = __m256i(Words{} + factor);
  const __m256i even = _mm256_mul_epu32(__m256i(x), factors);
  const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(__m256i(x), 32), factors);
  return Words(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa));
}

SHARDKEEP_INLINE inline void Transpose(Floats (&rows)[kLanes]) {
  Floats quads[kLanes];
#pragma GCC unroll 2
  for (int i = 0; i < kLanes; i += 4) {
    const Floats low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    const Floats high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    const Floats low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const Floats high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quads[i] = _mm256_shuffle_ps(low01, low23, 0x44);
    quads[i + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
    quads[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
    quads[i + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

#else

// Returns a · b + c, rounded once, however slow that is on this processor.
inline Floats Fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

// Returns a · b + c, rounded once or twice, whichever is faster.
inline Floats MulAdd(Floats a, Floats b, Floats c) { return a * b + c; }

inline Floats Sqrt(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

inline Words Extend(Halves x) { return __builtin_convertvector(x, Words); }
inline Halves Shorten(Words x) { return __builtin_convertvector(x, Halves); }

inline Words MulHigh(Words x, uint32_t factor) {
  for (int i = 0; i < kLanes; ++i) x[i] = static_cast<uint32_t>(uint64_t{x[i]} * factor >> 32);
  return x;
}

inline void Transpose(Floats (&rows)[kLanes]) {
  const Floats old[kLanes] = {rows[0], rows[1], rows[2], rows[3]};
  for (int i = 0; i < kLanes; ++i) rows[i] = Floats{old[0][i], old[1][i], old[2][i], old[3][i]};
}

#endif

// Loads `count` elements into the first lanes of a vector, and zeros into the rest.
template <typename Vector, typename T>
SHARDKEEP_INLINE inline Vector LoadAs(const T* from, int64_t count = kLanes) {
  Vector x = {};
  __builtin_memcpy(&x, from, count * sizeof(T));
  return x;
}

template <typename Vector, typename T>
SHARDKEEP_INLINE inline void Store(Vector x, T* to, int64_t count = kLanes) {
  static_assert(sizeof(Vector) == kLanes * sizeof(T));
  __builtin_memcpy(to, &x, count * sizeof(T));
}

SHARDKEEP_INLINE inline Floats Load(const float* from, int64_t count = kLanes) {
  return LoadAs<Floats>(from, count);
}

SHARDKEEP_INLINE inline Floats Load(const uint16_t* bf16, int64_t count = kLanes) {
  return FromBits(Extend(LoadAs<Halves>(bf16, count)) << 16);
}

// Rounds each lane of `x` to BF16, exactly as RoundToBf16 does.
inline Halves Narrow(Floats x) {
  const Words bits = Bits(x);
  const Ints is_nan = Ints(bits & 0x7fffffff) > 0x7f800000;
  return Shorten((is_nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Returns `x` in the first `count` lanes, and `rest` in the others.
SHARDKEEP_INLINE inline Floats First(int64_t count, Floats x, float rest = 0) {
  for (int64_t i = count; i < kLanes; ++i) x[i] = rest;
  return x;
}

inline float Sum(Floats x) {
  float sum = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}

// Covers `count` elements with vectors, and calls body(first, lanes) for each. The last, partial
// vector goes through the same arithmetic, so an element's result does not depend on where it lies.
template <typename Body>
SHARDKEEP_INLINE inline void ForVectors(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, kLanes);
  if (first < count) body(first, count - first);
}

}  // namespace shardkeep::train::SHARDKEEP_ISA
