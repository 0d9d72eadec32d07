#include "convert/translate/remainders.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/split_weight.h"
#include "ckpt/stream/stream.h"
#include "convert/model/megatron/arguments.h"
#include "convert/model/megatron/masters.h"
#include "convert/model/model_view.h"
#include "convert/transform/computed.h"
#include "convert/transform/derivation.h"
#include "convert/translate/arguments.h"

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

bool IsRemainder(float value) {
  return value == std::trunc(value) && value >= INT16_MIN && value <= INT16_MAX;
}

// Returns a function that joins BF16 weights with the remainders in `tensor`, which Megatron has
// stored as F32. It throws if a value is not an integer of 16 bits.
Formula::Function WideHalvesJoiner(const Source& source, size_t tensor) {
  return [path = source.path(), name = source.tensors()[tensor].name](
             const Box& box, std::span<const std::byte* const> inputs, std::byte* out) {
    for (int64_t i = 0, count = ElementCount(box.shape); i < count; ++i) {
      const auto remainder = ElementAt<float>(inputs[1], i);
      if (!IsRemainder(remainder)) {
        Fail(ErrorKind::kUnsupported,
             {{"To convert the weights as they are, and give up the optimizer's state",
               {Set(Option::kExclude), Unset(Option::kMasterWeights)}}},
             "{}: tensor {} should hold remainders of 16 bits, but has the value {}.", path,
             Quoted(name), remainder);
      }
      const uint32_t master =
          JoinMaster({ElementAt<uint16_t>(inputs[0], i), static_cast<int16_t>(remainder)});
      std::memcpy(out + i * sizeof(master), &master, sizeof(master));
    }
  };
}

struct Halves {
  size_t weight = 0;
  size_t remainder = 0;
  std::string master_name;
};

// Returns whether the F32 tensors that are stored as the master weights of `pairs` hold remainders.
// Whether a precision-aware optimizer stores those depends on the version of Transformer Engine, so
// samples decide: remainders are all small integers, and do not round to the weights.
bool LookLikeRemainders(const Source& source, const std::vector<Halves>& pairs) {
  constexpr int64_t kSampleElements = 1024;
  bool any_differs = false;
  for (const Halves& pair : pairs) {
    const Box whole = WholeBox(source.tensors()[pair.weight].shape);
    const Range range{0, std::min(kSampleElements, ElementCount(whole.shape))};
    if (range.empty()) continue;
    const std::string values = ReadFlat(source, pair.remainder, whole, range);
    for (int64_t i = 0; i < range.size(); ++i) {
      if (!IsRemainder(ElementAt<float>(AsBytes(values).data(), i))) return false;
    }
    any_differs = any_differs ||
                  !megatron::RoundTo({DType::kF32, values}, DType::kBF16,
                                     {DType::kBF16, ReadFlat(source, pair.weight, whole, range)});
  }
  return any_differs;
}

bool IsPrecisionAware(const Source& source) {
  return Holds("use_precision_aware_optimizer and store_param_remainders != False",
               ReadArgs(source).value_or(Variables()));
}

bool MayHaveRemainders(const Source& source) {
  return std::ranges::count(source.tensors(), DType::kI16, &TensorInfo::dtype) > 0 ||
         IsPrecisionAware(source);
}

// Returns the name of the master that takes the place of the remainder `stored`.
std::string MasterNameFor(std::string stored, const std::string& weight) {
  const size_t at = stored.find(kRemainderStateKey);
  const bool is_ours =
      at != std::string::npos && stored.substr(at + kRemainderStateKey.size()).starts_with('.');
  return is_ours ? stored.replace(at, kRemainderStateKey.size(), kMasterStateKey)
                 : TrainingName(Slot::kMaster, weight);
}

// Returns the remainders that have their BF16 weights. Megatron stores remainders under the names
// of master weights, so those are looked at too.
std::vector<Halves> FindHalves(const ModelView& view) {
  const Source& source = view.source();
  const ModelWeights weights = view.Weights();
  const Context quiet{.on_note = [](const std::string&) {}};
  std::vector<Halves> narrow;
  std::vector<Halves> wide;
  for (const auto& [parameter, entries] : view.Optimizer(weights, quiet).parameters) {
    const auto weight = weights.tensors.find(parameter);
    if (weight == weights.tensors.end()) continue;
    const TensorInfo& rounded = source.tensors()[weight->second];
    for (const auto& [key, name] : entries) {
      const std::optional<size_t> index = source.FindTensor(name);
      if (!index || rounded.dtype != DType::kBF16 ||
          source.tensors()[*index].shape != rounded.shape)
        continue;
      const DType dtype = source.tensors()[*index].dtype;
      if (key == kRemainderStateKey && dtype == DType::kI16)
        narrow.push_back({weight->second, *index, MasterNameFor(name, parameter)});
      if (key == kMasterStateKey && (dtype == DType::kI16 || dtype == DType::kF32))
        (dtype == DType::kI16 ? narrow : wide).push_back({weight->second, *index, name});
    }
  }
  if (view.HasMegatronNames() && IsPrecisionAware(source) && LookLikeRemainders(source, wide))
    narrow.insert(narrow.end(), wide.begin(), wide.end());
  return narrow;
}

SourcePtr WithArgsSayingJoined(SourcePtr source) {
  std::optional<Variables> args = ReadArgs(*source);
  if (!args) return source;
  (*args)["use_precision_aware_optimizer"] = false;
  (*args)[megatron::kOutdatedArgument] = true;
  Derivation derivation(std::move(source));
  derivation.SetValue(kArgsObject, ArgsObject(*args));
  return std::move(derivation).Finish();
}

}  // namespace

std::string RemainderName(std::string_view name) {
  return "optimizer.remainder." + std::string(name);
}

std::vector<std::string> RemainderNames(const Source& source) {
  if (!MayHaveRemainders(source)) return {};
  const ModelView view(source);
  std::vector<std::string> names;
  for (const TensorInfo& tensor : source.tensors()) {
    if (tensor.dtype == DType::kI16 && !tensor.shape.empty() && view.IsOptimizerState(tensor.name))
      names.push_back(tensor.name);
  }
  if (names.empty() && view.HasMegatronNames()) {
    for (const Halves& pair : FindHalves(view))
      names.push_back(source.tensors()[pair.remainder].name);
  }
  return names;
}

SourcePtr WithRemaindersJoined(SourcePtr source) {
  if (RemainderNames(*source).empty()) return source;
  std::vector<Formula> masters;
  std::vector<size_t> joined;
  for (const Halves& pair : FindHalves(ModelView(*source))) {
    const TensorInfo& remainder = source->tensors()[pair.remainder];
    masters.push_back(
        {pair.master_name,
         DType::kF32,
         remainder.shape,
         {pair.weight, pair.remainder},
         remainder.dtype == DType::kI16 ? JoinHalves : WideHalvesJoiner(*source, pair.remainder)});
    joined.push_back(pair.remainder);
  }
  if (joined.empty()) return source;
  return WithArgsSayingJoined(WithComputed(std::move(source), std::move(masters), joined));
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
