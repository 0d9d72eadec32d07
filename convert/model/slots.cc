#include "convert/model/slots.h"

#include <algorithm>

namespace shardkeep {

std::string MegatronName(Slot slot, std::string_view key) {
  constexpr std::array kPrefixes = {"", "optimizer.state.param.", "optimizer.state.exp_avg.",
                                    "optimizer.state.exp_avg_sq."};
  return kPrefixes.at(static_cast<size_t>(slot)) + std::string(key);
}

std::string TrainingName(Slot slot, std::string_view name) {
  return std::string(TrainingPrefix(slot)).append(name);
}

bool SlotTable::Has(const std::string& name) const {
  return std::ranges::any_of(slots, [&](const auto& slot) { return slot.contains(name); });
}

void SlotTable::Erase(const std::string& name) {
  for (auto& slot : slots) slot.erase(name);
}

}  // namespace shardkeep
