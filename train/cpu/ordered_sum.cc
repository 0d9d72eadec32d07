#include "train/cpu/ordered_sum.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "train/device/bf16.h"

namespace shardkeep::train {
namespace {

// The partial sums of this many elements stay in the first-level cache.
constexpr size_t kBlock = 512;

float Widen(uint16_t value) { return WidenBf16(value); }
float Widen(float value) { return value; }
double Widen(double value) { return value; }

template <typename T>
void Sum(std::span<const std::byte* const> terms, std::span<std::byte> bytes) {
  const size_t size = bytes.size() / sizeof(T);
  std::array<decltype(Widen(T{})), kBlock> partial;
  for (size_t at = 0; at < size; at += kBlock) {
    const size_t count = std::min(kBlock, size - at);
    const auto block_of = [&](size_t term) { return reinterpret_cast<const T*>(terms[term]) + at; };
    const T* const first = block_of(0);
    const T* const second = block_of(1);
    for (size_t i = 0; i < count; ++i) partial[i] = Widen(first[i]) + Widen(second[i]);
    for (size_t term = 2; term < terms.size(); ++term) {
      const T* const next = block_of(term);
      for (size_t i = 0; i < count; ++i) partial[i] += Widen(next[i]);
    }
    T* const sum = reinterpret_cast<T*>(bytes.data()) + at;
    if constexpr (std::is_same_v<T, uint16_t>) {
      for (size_t i = 0; i < count; ++i) sum[i] = RoundToBf16(partial[i]);
    } else {
      std::copy_n(partial.data(), count, sum);
    }
  }
}

}  // namespace

void OrderedSum(DType dtype, std::span<const std::byte* const> terms, std::span<std::byte> sum) {
  if (dtype == DType::kBF16) return Sum<uint16_t>(terms, sum);
  if (dtype == DType::kF32) return Sum<float>(terms, sum);
  Sum<double>(terms, sum);
}

}  // namespace shardkeep::train
