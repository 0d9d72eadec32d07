#include <optional>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/cast.h"
#include "convert/transform/cast.h"
#include "convert/transform/derivation.h"
#include "convert/translate/remainders.h"
#include "train/state/starting_point.h"

namespace shardkeep::train {
namespace {

bool IsWeight(const TensorInfo& tensor) { return tensor.name.starts_with(kWeightPrefix); }

// The indices in a source of one weight, and of its master weight and its remainder if those are
// stored.
struct Parts {
  Parts(const Source& state, size_t index)
      : name(state.tensors()[index].name.substr(kWeightPrefix.size())),
        weight(index),
        master(state.FindTensor(std::string(kMasterPrefix) + name)),
        remainder(state.FindTensor(std::string(kRemainderPrefix) + name)) {}

  std::string name;
  size_t weight;
  std::optional<size_t> master;
  std::optional<size_t> remainder;
};

void Check(const Source& state, const Parts& parts) {
  const TensorInfo& weight = state.tensors()[parts.weight];
  const auto require = [&](size_t index, bool fits) {
    const TensorInfo& part = state.tensors()[index];
    if (fits && part.shape == weight.shape) return;
    Fail(ErrorKind::kInvalidArgument,
         "{}: tensor {} is {}, which does not belong with {}, which is {}. Start from the weights "
         "alone, with model.from and optimizer.load_state = false.",
         state.path(), Quoted(part.name), FormatType(part), Quoted(weight.name),
         FormatType(weight));
  };
  if (parts.master) require(*parts.master, IsCastable(state.tensors()[*parts.master].dtype));
  if (parts.remainder) {
    require(*parts.remainder, !parts.master && weight.dtype == DType::kBF16 &&
                                  state.tensors()[*parts.remainder].dtype == DType::kI16);
  }
}

// Returns the index of the more precise of the weight and its master weight. An F32 master weight
// wins even over a wider weight, which can only have been cast up afterwards.
size_t MostPrecise(const Source& state, const Parts& parts) {
  const auto bits = [&](size_t index) { return BitsPerElement(state.tensors()[index].dtype); };
  const bool has_better = parts.master && bits(*parts.master) >= std::min(32, bits(parts.weight));
  return has_better ? *parts.master : parts.weight;
}

// Returns `state` with each weight and master weight replaced by the stored tensor that it is to be
// cast or split from.
SourcePtr WithOriginsChosen(const SourcePtr& state, DType dtype, MasterWeights master) {
  Derivation derivation(state);
  derivation.tensors.clear();
  const auto add = [&](std::string name, size_t origin) {
    TensorInfo info = state->tensors()[origin];
    info.name = std::move(name);
    info.alias_of.reset();
    derivation.tensors.push_back({std::move(info), origin});
  };
  for (size_t i = 0; i < state->tensors().size(); ++i) {
    const TensorInfo& tensor = state->tensors()[i];
    if (tensor.name.starts_with(kMasterPrefix) || tensor.name.starts_with(kRemainderPrefix))
      continue;
    if (!IsWeight(tensor)) {
      add(tensor.name, i);
      continue;
    }
    const Parts parts(*state, i);
    const size_t best = MostPrecise(*state, parts);
    add(tensor.name, dtype != DType::kF32 && tensor.dtype == dtype ? i : best);
    if (parts.remainder) {
      add(std::string(kRemainderPrefix) + parts.name, *parts.remainder);
    } else if (master == MasterWeights::kRemainders && best == i && tensor.dtype == dtype) {
      derivation.AddZeros(std::string(kRemainderPrefix) + parts.name, DType::kI16, tensor.shape);
    } else if (master != MasterWeights::kNone) {
      add(std::string(kMasterPrefix) + parts.name, best);
    }
  }
  return std::move(derivation).Finish();
}

}  // namespace

SourcePtr InPrecision(const SourcePtr& state, const Precision& precision) {
  const MasterWeights master =
      precision.weights == DType::kF32 ? MasterWeights::kNone : precision.master;
  const bool wants_remainders = master == MasterWeights::kRemainders;
  if (wants_remainders && precision.weights != DType::kBF16) {
    Fail(ErrorKind::kInvalidArgument, "remainders need BF16 weights, not {}.",
         DTypeName(precision.weights));
  }
  for (size_t i = 0; i < state->tensors().size(); ++i) {
    if (IsWeight(state->tensors()[i])) Check(*state, Parts(*state, i));
  }
  SourcePtr result = WithOriginsChosen(wants_remainders ? state : WithRemaindersJoined(state),
                                       precision.weights, master);
  result = Cast(std::move(result), DType::kF32, [](const TensorInfo& tensor) {
    return tensor.name.starts_with(kMasterPrefix) || tensor.name.starts_with(kExpAvgPrefix) ||
           tensor.name.starts_with(kExpAvgSqPrefix);
  });
  if (wants_remainders) return WithMastersSplit(std::move(result));
  return Cast(std::move(result), precision.weights, IsWeight);
}

}  // namespace shardkeep::train
