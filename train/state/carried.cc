#include "train/state/carried.h"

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

void ReadValues(const Source& checkpoint, size_t index, CarriedTensor& carried) {
  const TensorInfo& tensor = checkpoint.tensors()[index];
  if (tensor.shape != carried.shape || !IsCastable(tensor.dtype)) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: tensor {} is {}, but the configured model needs floats of shape {}. Give the "
         "checkpoint's own config.json.",
         checkpoint.path(), Quoted(tensor.name), FormatType(tensor), FormatShape(carried.shape));
  }
  const int64_t count = std::ssize(carried.values);
  std::vector<std::byte> bytes(ByteCount(tensor.dtype, count));
  const TensorRead read{index, DensePiece(WholeBox(tensor.shape), bytes.data())};
  checkpoint.Read({&read, 1});
  CastElements(tensor.dtype, bytes.data(), DType::kF32,
               reinterpret_cast<std::byte*>(carried.values.data()), count);
}

}  // namespace

void ReadCarried(const Source& checkpoint, Inventory& inventory) {
  if (inventory.carried.empty()) return;
  const std::map<std::string, size_t> tensors = FindModel(ModelView(checkpoint), inventory).tensors;
  std::vector<CarriedTensor> kept;
  for (CarriedTensor& carried : inventory.carried) {
    const auto stored = std::ranges::find_if(
        tensors, [&](const auto& tensor) { return MatchesGlob(carried.pattern, tensor.first); });
    if (stored != tensors.end()) ReadValues(checkpoint, stored->second, carried);
    if (stored != tensors.end() || carried.is_derived) kept.push_back(std::move(carried));
  }
  inventory.carried = std::move(kept);
}

void DescribeCarried(const Inventory& inventory, StateDict& state) {
  for (const CarriedTensor& carried : inventory.carried) {
    // A save only reads.
    state.Add(Whole(std::string(kWeightPrefix) + carried.name, carried.shape), DType::kF32,
              const_cast<float*>(carried.values.data()));
  }
}

SourcePtr WithoutCarried(const SourcePtr& step, const Inventory& inventory) {
  if (inventory.carried.empty()) return step;
  Derivation derivation(step);
  for (const CarriedTensor& carried : inventory.carried) {
    const std::string name = std::string(kWeightPrefix) + carried.name;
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
