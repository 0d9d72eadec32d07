#include "train/state/untrained_tensors.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/cast.h"
#include "ckpt/model/naming.h"
#include "convert/model/small_reads.h"
#include "convert/transform/derivation.h"
#include "train/state/stored_weights.h"

namespace shardkeep::train {
namespace {

void ReadValues(const Source& checkpoint, size_t index, UntrainedTensor& untrained) {
  const TensorInfo& tensor = checkpoint.tensors()[index];
  if (tensor.shape != untrained.shape || !IsCastable(tensor.dtype)) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: tensor {} is {}, but the configured model needs floats of shape {}. Give the "
         "checkpoint's own config.json.",
         checkpoint.path(), Quoted(tensor.name), FormatType(tensor), FormatShape(untrained.shape));
  }
  const int64_t count = std::ssize(untrained.values);
  std::vector<std::byte> bytes(ByteCount(tensor.dtype, count));
  const TensorRead read{index, DensePiece(WholeBox(tensor.shape), bytes.data())};
  checkpoint.Read({&read, 1});
  CastElements(tensor.dtype, bytes.data(), DType::kF32,
               reinterpret_cast<std::byte*>(untrained.values.data()), count);
}

}  // namespace

void ReadUntrained(const Source& checkpoint, ModelSchema& schema) {
  if (schema.untrained.empty()) return;
  const std::map<std::string, size_t> tensors = FindModel(ModelView(checkpoint), schema).tensors;
  std::vector<UntrainedTensor> kept;
  for (UntrainedTensor& untrained : schema.untrained) {
    const auto stored = std::ranges::find_if(
        tensors, [&](const auto& tensor) { return MatchesGlob(untrained.pattern, tensor.first); });
    if (stored != tensors.end()) ReadValues(checkpoint, stored->second, untrained);
    if (stored != tensors.end() || untrained.is_derived) kept.push_back(std::move(untrained));
  }
  schema.untrained = std::move(kept);
}

void DescribeUntrained(const ModelSchema& schema, StateDict& state) {
  for (const UntrainedTensor& untrained : schema.untrained) {
    // The cast is safe, since a save only reads the values.
    state.Add(Whole(std::string(kWeightPrefix) + untrained.name, untrained.shape), DType::kF32,
              const_cast<float*>(untrained.values.data()));
  }
}

SourcePtr WithoutUntrained(const SourcePtr& step, const ModelSchema& schema) {
  if (schema.untrained.empty()) return step;
  Derivation derivation(step);
  for (const UntrainedTensor& untrained : schema.untrained) {
    const std::string name = std::string(kWeightPrefix) + untrained.name;
    if (step->FindTensor(name)) derivation.Take(name);
  }
  return std::move(derivation).Finish();
}

bool StoresApart(const Source& checkpoint, const std::string& first, const std::string& second) {
  const auto is_either = [&](const std::string& name) { return name == first || name == second; };
  const std::map<std::string, size_t> tensors = FindModel(ModelView(checkpoint), is_either).tensors;
  return tensors.contains(first) && tensors.contains(second) &&
         !AreSameTensor(checkpoint, tensors.at(first), tensors.at(second));
}

}  // namespace shardkeep::train
