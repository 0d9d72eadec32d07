#include "convert/translate/remainders.h"

#include <cstring>
#include <optional>
#include <utility>

#include "ckpt/memory/split_weight.h"
#include "convert/slots.h"
#include "convert/transform/computed.h"

namespace shardkeep {
namespace {

template <typename T>
T ElementAt(const std::byte* data, int64_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

void JoinHalves(const Box& box, std::span<const std::byte* const> inputs, std::byte* out) {
  const std::byte* weights = inputs[0];
  const std::byte* remainders = inputs[1];
  for (int64_t i = 0, count = ElementCount(box.shape); i < count; ++i) {
    const uint32_t master =
        JoinMaster({ElementAt<uint16_t>(weights, i), ElementAt<int16_t>(remainders, i)});
    std::memcpy(out + i * sizeof(master), &master, sizeof(master));
  }
}

template <auto kHalf>
void TakeHalf(const Box& box, std::span<const std::byte* const> inputs, std::byte* out) {
  const std::byte* masters = inputs[0];
  for (int64_t i = 0, count = ElementCount(box.shape); i < count; ++i) {
    const auto half = SplitMaster(ElementAt<uint32_t>(masters, i)).*kHalf;
    std::memcpy(out + i * sizeof(half), &half, sizeof(half));
  }
}

// An earlier conversion may have taken the weights' prefix off.
std::optional<size_t> FindWeight(const Source& source, const std::string& name) {
  const std::optional<size_t> wrapped = source.FindTensor(TrainingName(Slot::kWeight, name));
  return wrapped ? wrapped : source.FindTensor(name);
}

}  // namespace

std::string RemainderName(std::string_view name) {
  return "optimizer.remainder." + std::string(name);
}

std::vector<std::string> RemainderNames(const Source& source) {
  const std::string prefix = RemainderName("");
  std::vector<std::string> names;
  for (const TensorInfo& tensor : source.tensors()) {
    if (tensor.name.starts_with(prefix) && tensor.dtype == DType::kI16)
      names.push_back(tensor.name);
  }
  return names;
}

SourcePtr WithRemaindersJoined(SourcePtr source) {
  std::vector<Formula> masters;
  std::vector<size_t> joined;
  for (const std::string& stored : RemainderNames(*source)) {
    const std::string name = stored.substr(RemainderName("").size());
    const size_t remainder = source->TensorIndex(stored);
    const Dims& shape = source->tensors()[remainder].shape;
    const std::optional<size_t> weight = FindWeight(*source, name);
    if (!weight || source->tensors()[*weight].dtype != DType::kBF16 ||
        source->tensors()[*weight].shape != shape) {
      continue;
    }
    masters.push_back(
        {TrainingName(Slot::kMaster, name), DType::kF32, shape, {*weight, remainder}, JoinHalves});
    joined.push_back(remainder);
  }
  return WithComputed(std::move(source), std::move(masters), joined);
}

SourcePtr WithMastersSplit(SourcePtr source) {
  const std::string prefix = TrainingName(Slot::kMaster, "");
  std::vector<Formula> halves;
  std::vector<size_t> replaced;
  for (size_t master = 0; master < source->tensors().size(); ++master) {
    const TensorInfo& info = source->tensors()[master];
    if (!info.name.starts_with(prefix) || info.dtype != DType::kF32) continue;
    const std::string name = info.name.substr(prefix.size());
    const std::string weight = TrainingName(Slot::kWeight, name);
    halves.push_back({weight, DType::kBF16, info.shape, {master}, TakeHalf<&SplitWeight::weight>});
    halves.push_back({RemainderName(name),
                      DType::kI16,
                      info.shape,
                      {master},
                      TakeHalf<&SplitWeight::remainder>});
    replaced.insert(replaced.end(), {master, source->TensorIndex(weight)});
  }
  return WithComputed(std::move(source), std::move(halves), replaced);
}

}  // namespace shardkeep
