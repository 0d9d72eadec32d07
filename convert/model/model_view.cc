#include "convert/model/model_view.h"

#include <algorithm>
#include <array>
#include <utility>

#include "convert/model/wrappers.h"

namespace shardkeep {

ModelView::ModelView(const Source& source)
    : source_(source),
      state_(FindStateEntries(source)),
      megatron_wrapper_(FindMegatronWrapper(source, state_)) {}

bool ModelView::IsTrainingState() const {
  return !state_.empty() || !std::ranges::all_of(source_.objects(), IsFileObject);
}

ModelWeights ModelView::Weights(const NameEvidence& evidence) const {
  if (megatron_wrapper_) return SortMegatronWeights(source_, state_, *megatron_wrapper_);
  NameEvidence all = evidence;
  if (!all.is_training_state) all.is_training_state = IsTrainingState();
  return SortWeights(source_, state_, all);
}

OptimizerState ModelView::Optimizer(const ModelWeights& weights, const Context& context,
                                    const std::vector<size_t>& usual_order) const {
  return GatherOptimizerState(source_, state_, weights, usual_order, context);
}

SlotTable ModelView::Slots(const ModelWeights& weights, const OptimizerState& optimizer) const {
  constexpr auto kKeys =
      std::to_array<std::pair<Slot, std::string_view>>({{Slot::kMaster, kMasterStateKey},
                                                        {Slot::kExpAvg, "exp_avg"},
                                                        {Slot::kExpAvgSq, "exp_avg_sq"}});
  SlotTable table;
  table[Slot::kWeight] = weights.tensors;
  for (const auto& [parameter, entries] : optimizer.parameters) {
    for (const auto& [slot, key] : kKeys) {
      const auto entry = entries.find(std::string(key));
      if (entry == entries.end()) continue;
      if (const std::optional<size_t> tensor = source_.FindTensor(entry->second))
        table[slot].emplace(parameter, *tensor);
    }
  }
  std::vector<bool> is_placed(source_.tensors().size());
  for (const auto& slot : table.slots) {
    for (const auto& [name, tensor] : slot) is_placed[tensor] = true;
  }
  for (size_t i = 0; i < is_placed.size(); ++i) {
    if (!is_placed[i]) table.others.push_back(i);
  }
  return table;
}

}  // namespace shardkeep
