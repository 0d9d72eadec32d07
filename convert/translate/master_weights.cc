#include "convert/translate/master_weights.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/model/megatron/state.h"
#include "convert/model/model_view.h"
#include "convert/transform/derivation.h"
#include "convert/translate/master_proof.h"
#include "convert/translate/remainders.h"

namespace shardkeep {
namespace {

size_t StoredIndex(const Source& source, size_t index) {
  const std::optional<std::string>& target = source.tensors()[index].alias_of;
  return target ? source.TensorIndex(*target) : index;
}

// Returns a map from the index of each stored weight to that of its master weight. A tied weight
// has one master weight, which may be stored under any of its names.
std::map<size_t, size_t> PairMasters(const Source& source, const SlotTable& table) {
  std::map<size_t, size_t> masters;
  for (const auto& [name, index] : table[Slot::kMaster]) {
    const auto found = table[Slot::kWeight].find(name);
    if (found == table[Slot::kWeight].end()) continue;
    const TensorInfo& master = source.tensors()[index];
    const TensorInfo& weight = source.tensors()[found->second];
    if (master.shape != weight.shape || !IsFloat(master.dtype)) {
      Fail(ErrorKind::kUnsupported,
           {{"To convert the weights as they are", {Unset(Option::kMasterWeights)}}},
           "{}: tensor {} is {}, which is no whole copy of {}, which is {}.", source.path(),
           Quoted(master.name), FormatType(master), Quoted(weight.name), FormatType(weight));
    }
    masters.emplace(StoredIndex(source, found->second), index);
  }
  if (masters.empty()) {
    Fail(ErrorKind::kInvalidArgument,
         {{"To convert the weights as they are", {Unset(Option::kMasterWeights)}}},
         "{}: there are no master weights, such as 'optimizer.master.<name>' for 'model.<name>'.",
         source.path());
  }
  return masters;
}

}  // namespace

SourcePtr WithMasterWeights(SourcePtr source, bool keep_masters, const Context& context) {
  // NameOptimizerBuckets compares the master weights with the weights, so those from buckets need
  // no second comparison.
  const bool is_proved = std::ranges::any_of(source->tensors(), IsOptimizerBucket);
  source = NameOptimizerBuckets(WithRemaindersJoined(std::move(source)), context);
  const ModelView view(*source);
  const ModelWeights weights = view.Weights();
  const SlotTable table = view.Slots(weights, view.Optimizer(weights, context));
  const std::map<size_t, size_t> masters = PairMasters(*source, table);
  Derivation derivation(is_proved ? source : WithMastersProved(source, table));
  std::set<std::string> moved;
  std::vector<std::string> kept;
  for (const auto& [name, index] : table[Slot::kWeight]) {
    Derivation::Tensor& weight = derivation.tensors[index];
    const auto found = masters.find(StoredIndex(*source, index));
    if (found == masters.end()) {
      if (IsFloat(weight.info.dtype) && BitsPerElement(weight.info.dtype) < 32)
        kept.push_back(weight.info.name);
      continue;
    }
    if (!keep_masters) moved.insert(source->tensors()[found->second].name);
    weight.base = StoredIndex(*source, found->second);
    TensorInfo master = source->tensors()[weight.base];
    if (weight.info.alias_of) master.alias_of = master.name;
    master.name = weight.info.name;
    weight.info = std::move(master);
  }
  std::erase_if(derivation.tensors,
                [&](const auto& tensor) { return moved.contains(tensor.info.name); });
  if (!kept.empty())
    context.Note("these have no master copy, and keep their dtype: " + QuotedList(kept));
  return std::move(derivation).Finish();
}

}  // namespace shardkeep
