#include "convert/slots.h"

#include <algorithm>

#include "convert/names.h"

namespace shardkeep {
namespace {

std::optional<Slot> SlotCalled(std::string_view word) {
  if (IsMasterKey(word)) return Slot::kMaster;
  if (word == "exp_avg") return Slot::kExpAvg;
  if (word == "exp_avg_sq") return Slot::kExpAvgSq;
  return std::nullopt;
}

bool IsMegatronLayer(std::string_view key) {
  return (key.starts_with("decoder.layers.") || key.starts_with("encoder.layers.")) &&
         (key.find(".self_attention.linear_") != std::string_view::npos ||
          key.find(".linear_fc") != std::string_view::npos);
}

// What the training loop saves beside the model.
bool IsMegatronBookkeeping(std::string_view name) {
  const std::string_view first = NameComponents(name).front();
  return first.starts_with("rng_state") || first.starts_with("rerun_state_machine") ||
         first == "opt_param_scheduler" || first == "num_floating_point_operations_so_far" ||
         name.find("._extra_state") != std::string_view::npos;
}

// An optimizer may know a weight with or without its wrappers, so this drops one after the other.
std::optional<std::string> FindWeight(const SlotTable& table, std::string name) {
  while (!table[Slot::kWeight].contains(name)) {
    const size_t dot = name.find('.');
    if (dot == std::string::npos) return std::nullopt;
    name.erase(0, dot + 1);
  }
  return name;
}

}  // namespace

std::string MegatronName(Slot slot, std::string_view key) {
  constexpr std::array kPrefixes = {"", "optimizer.state.param.", "optimizer.state.exp_avg.",
                                    "optimizer.state.exp_avg_sq."};
  return kPrefixes.at(static_cast<size_t>(slot)) + std::string(key);
}

std::string TrainingName(Slot slot, std::string_view name) {
  return std::string(TrainingPrefix(slot)).append(name);
}

std::optional<SlotName> ParseStateName(std::string_view name) {
  if (!IsOptimizerState(name)) return std::nullopt;
  const std::string plain = WithoutTorchWrappers(name);
  const std::vector<std::string_view> words = NameComponents(plain);
  const auto start_of = [&](size_t word) { return words[word].data() - plain.data(); };
  // The slot follows the optimizer's own key, and "state" if there is one, or else ends the name.
  size_t next = std::ranges::find_if(words, IsOptimizerState) - words.begin();
  if (next < words.size() && !SlotCalled(words[next])) ++next;
  if (next < words.size() && words[next] == "state") ++next;
  if (next + 1 >= words.size()) return std::nullopt;
  const std::optional<Slot> last = SlotCalled(words.back());
  if (const std::optional<Slot> slot = SlotCalled(words[next]))
    return SlotName{*slot, plain.substr(start_of(next + 1))};
  if (!last) return std::nullopt;
  return SlotName{*last,
                  plain.substr(start_of(next), start_of(words.size() - 1) - start_of(next) - 1)};
}

bool SlotTable::Has(const std::string& name) const {
  return std::ranges::any_of(slots, [&](const auto& slot) { return slot.contains(name); });
}

void SlotTable::Erase(const std::string& name) {
  for (auto& slot : slots) slot.erase(name);
}

bool HasMegatronNames(const Source& source) {
  if (source.FindObject("args") && source.FindTensor("embedding.word_embeddings.weight"))
    return true;
  return std::ranges::any_of(source.tensors(), [](const TensorInfo& tensor) {
    if (!tensor.name.starts_with("optimizer.state.")) return IsMegatronLayer(tensor.name);
    const std::optional<SlotName> state = ParseStateName(tensor.name);
    return state && IsMegatronLayer(state->name);
  });
}

SlotTable SortMegatronTensors(const Source& source) {
  SlotTable table;
  for (size_t i = 0; i < source.tensors().size(); ++i) {
    const std::string& name = source.tensors()[i].name;
    std::optional<SlotName> known;
    if (name.find("optimizer.state.") != std::string::npos) known = ParseStateName(name);
    if (!IsOptimizerState(name) && !IsMegatronBookkeeping(name)) known = {Slot::kWeight, name};
    if (!known || !table[known->slot].emplace(known->name, i).second) table.others.push_back(i);
  }
  return table;
}

SlotTable SortWrappedTensors(const Source& source, const std::string& wrapper) {
  SlotTable table;
  std::vector<size_t> rest;
  for (size_t i = 0; i < source.tensors().size(); ++i) {
    const std::string name = WithoutTorchWrappers(source.tensors()[i].name);
    if (IsOptimizerState(name) || !name.starts_with(wrapper) ||
        !table[Slot::kWeight].emplace(name.substr(wrapper.size()), i).second) {
      rest.push_back(i);
    }
  }
  for (const size_t i : rest) {
    const std::optional<SlotName> state = ParseStateName(source.tensors()[i].name);
    const auto weight = state ? FindWeight(table, state->name) : std::nullopt;
    if (!state || !weight || !table[state->slot].emplace(*weight, i).second)
      table.others.push_back(i);
  }
  return table;
}

}  // namespace shardkeep
