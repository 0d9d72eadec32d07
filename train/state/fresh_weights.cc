#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <utility>

#include <fmt/core.h>

#include "ckpt/digest/crc64.h"
#include "ckpt/memory/run_map.h"
#include "convert/transform/computed.h"
#include "train/device/philox.h"
#include "train/state/starting_point.h"

namespace shardkeep::train {
namespace {

// Random values are made in aligned batches of this many pairs, by loops that the compiler
// vectorises.
constexpr int kPairs = 32;
constexpr int64_t kBatchElements = 2 * kPairs;
using Batch = std::array<float, kBatchElements>;

// Returns ln(value). This series and those of Sine and Cosine are good to about 1e-7. The C
// library's functions would take most of the time, and their last bit depends on the processor.
float Logarithm(float value) {
  constexpr auto kLeast = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  const int32_t exponent = (std::bit_cast<int32_t>(value) - kLeast) >> 23;
  const auto near_one = std::bit_cast<float>(std::bit_cast<int32_t>(value) - (exponent << 23));
  const float x = (near_one - 1) / (near_one + 1);
  const float y = x * x;
  return static_cast<float>(exponent) * std::numbers::ln2_v<float> +
         x * (2 + y * (2.0F / 3 + y * (2.0F / 5 + y * (2.0F / 7))));
}

// Sine and Cosine are accurate only for angles within a quarter turn of 0.
float Sine(float x) {
  const float y = -x * x;
  const float tail = 1.0F / 5040 + y * (1.0F / 362880 + y * (1.0F / 39916800));
  return x * (1 + y * (1.0F / 6 + y * (1.0F / 120 + y * tail)));
}

float Cosine(float x) {
  const float y = -x * x;
  const float tail = 1.0F / 40320 + y * (1.0F / 3628800 + y * (1.0F / 479001600));
  return 1 + y * (1.0F / 2 + y * (1.0F / 24 + y * (1.0F / 720 + y * tail)));
}

// Returns batch number `batch` of the standard normal values for `key`, by the Box-Muller
// transform.
Batch StandardNormals(uint64_t key, int64_t batch) {
  std::array<uint32_t, kBatchElements> words;
  for (uint32_t block = 0; block < kBatchElements / 4; ++block) {
    const PhiloxWords four =
        Philox(key, {static_cast<uint32_t>(batch), static_cast<uint32_t>(batch >> 32), block, 0});
    std::ranges::copy(four, words.begin() + 4 * block);
  }
  std::array<float, kPairs> radii;
  for (int i = 0; i < kPairs; ++i) {
    const auto number = static_cast<float>(static_cast<int32_t>(words[i] >> 1));
    radii[i] = -2 * Logarithm((number + 0.5F) * 0x1p-31F);
  }
  for (float& radius : radii) radius = std::sqrt(radius);
  Batch values;
  for (int i = 0; i < kPairs; ++i) {
    const auto number = static_cast<float>(static_cast<int32_t>(words[kPairs + i]));
    const float half_angle = number * (0x1p-32F * std::numbers::pi_v<float>);
    const float sine = Sine(half_angle);
    const float cosine = Cosine(half_angle);
    values[i] = radii[i] * (cosine * cosine - sine * sine);
    values[kPairs + i] = radii[i] * (2 * sine * cosine);
  }
  return values;
}

class EmptySource final : public Source {
 public:
  explicit EmptySource(std::string path) : Source({.path = std::move(path)}) {}

 private:
  void DoRead(std::span<const TensorRead>, const ReadOptions&) const override {}
  void DoReadObject(size_t, int64_t, MutableByteSpan) const override {}
};

class NormalValues {
 public:
  NormalValues(const WeightInfo& weight, uint64_t seed)
      : key_(DeriveKey(seed, RandomUse::kWeights, Crc64(AsBytes(weight.name)))),
        mean_(weight.mean),
        deviation_(weight.deviation),
        strides_(RowMajorStrides(weight.shape)) {}

  void operator()(const Box& box, std::span<const std::byte* const>, std::byte* out) const {
    // The dtype is given as U8, so that the RunMap's byte offsets count elements.
    const RunMap runs(DType::kU8, box.shape, strides_, RowMajorStrides(box.shape));
    const int64_t first = Distance(Dims(box.offset.size()), box.offset, strides_);
    runs.ForEachRun({0, runs.size_bytes()}, [&](int64_t from, int64_t to, int64_t count) {
      Fill({first + from, first + from + count}, out + to * sizeof(float));
    });
  }

 private:
  void Fill(Range elements, std::byte* out) const {
    for (int64_t next = elements.begin; next < elements.end;) {
      Batch values = deviation_ == 0 ? Batch() : StandardNormals(key_, next / kBatchElements);
      for (float& value : values) value = mean_ + deviation_ * value;
      const int64_t skip = next % kBatchElements;
      const int64_t count = std::min(kBatchElements - skip, elements.end - next);
      std::memcpy(out + (next - elements.begin) * sizeof(float), &values[skip],
                  count * sizeof(float));
      next += count;
    }
  }

  uint64_t key_;
  float mean_;
  float deviation_;
  Dims strides_;
};

}  // namespace

SourcePtr FreshWeights(const ModelSchema& schema, uint64_t seed) {
  std::vector<Formula> formulas;
  formulas.reserve(schema.weights.size());
  for (const WeightInfo& weight : schema.weights) {
    formulas.push_back({.name = std::string(kWeightPrefix) + weight.name,
                        .shape = weight.shape,
                        .compute = NormalValues(weight, seed)});
  }
  // The path names the seed. Load compares the ranks' paths, so it finds out if their seeds differ.
  return WithComputed(std::make_shared<EmptySource>(fmt::format("fresh weights of seed {}", seed)),
                      std::move(formulas), {});
}

}  // namespace shardkeep::train
