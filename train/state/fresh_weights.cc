#include <array>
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

constexpr int64_t kBlockElements = 4;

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
    // With one byte for each element, the offsets of runs count elements.
    const RunMap runs(DType::kU8, box.shape, strides_, RowMajorStrides(box.shape));
    const int64_t first = Distance(Dims(box.offset.size()), box.offset, strides_);
    runs.ForEachRun({0, runs.size_bytes()}, [&](int64_t from, int64_t to, int64_t count) {
      Fill({first + from, first + from + count}, out + to * sizeof(float));
    });
  }

 private:
  void Fill(Range elements, std::byte* out) const {
    for (int64_t block = elements.begin / kBlockElements, i = elements.begin; i < elements.end;
         ++block) {
      const std::array<float, kBlockElements> values = Block(block);
      for (; i < elements.end && i / kBlockElements == block; ++i, out += sizeof(float))
        std::memcpy(out, &values[i % kBlockElements], sizeof(float));
    }
  }

  // Box-Muller, on each pair of words.
  std::array<float, kBlockElements> Block(int64_t block) const {
    std::array<float, kBlockElements> values = {mean_, mean_, mean_, mean_};
    if (deviation_ == 0) return values;
    const PhiloxWords words =
        Philox(key_, {static_cast<uint32_t>(block), static_cast<uint32_t>(block >> 32), 0, 0});
    for (size_t i = 0; i < values.size(); i += 2) {
      const float uniform = (static_cast<float>(words[i]) + 0.5F) * 0x1p-32F;  // Never 0.
      const float radius = deviation_ * std::sqrt(-2 * std::log(uniform));
      const float angle = static_cast<float>(words[i + 1]) * (0x1p-31F * std::numbers::pi_v<float>);
      values[i] += radius * std::cos(angle);
      values[i + 1] += radius * std::sin(angle);
    }
    return values;
  }

  uint64_t key_;
  float mean_;
  float deviation_;
  Dims strides_;
};

}  // namespace

SourcePtr FreshWeights(const Inventory& inventory, uint64_t seed) {
  std::vector<Formula> formulas;
  formulas.reserve(inventory.weights.size());
  for (const WeightInfo& weight : inventory.weights) {
    formulas.push_back({.name = std::string(kWeightPrefix) + weight.name,
                        .shape = weight.shape,
                        .compute = NormalValues(weight, seed)});
  }
  // Load compares the ranks' paths, so it finds out if their seeds differ.
  return WithComputed(std::make_shared<EmptySource>(fmt::format("fresh weights of seed {}", seed)),
                      std::move(formulas), {});
}

}  // namespace shardkeep::train
