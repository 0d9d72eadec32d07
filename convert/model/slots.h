// Sorts tensors into slots. A slot is one of the four tensors that training with Adam keeps for a
// parameter: the weight, its master weight and the two moments.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

enum class Slot : uint8_t { kWeight, kMaster, kExpAvg, kExpAvgSq };

inline constexpr std::array kSlots = {Slot::kWeight, Slot::kMaster, Slot::kExpAvg, Slot::kExpAvgSq};

// The prefix of tensors that Megatron has no use for, but that travel in a Megatron checkpoint so
// that a translation back can restore them.
inline constexpr std::string_view kCarriedPrefix = "hf_extra.";

// Returns Megatron's name for this `slot` of the weight `key`. It is `key` itself for the weight,
// and "optimizer.state.param.<key>" for its master weight.
std::string MegatronName(Slot slot, std::string_view key);

// Returns the prefix that `slot` has in Shardkeep's own training states.
constexpr std::string_view TrainingPrefix(Slot slot) {
  constexpr std::array kPrefixes = {"model.", "optimizer.master.", "optimizer.exp_avg.",
                                    "optimizer.exp_avg_sq."};
  return kPrefixes.at(static_cast<size_t>(slot));
}
// Returns the name of this `slot` of the weight `name` in Shardkeep's own training states.
std::string TrainingName(Slot slot, std::string_view name);

// The indices of a source's tensors, by slot. `others` has those that are in no slot.
struct SlotTable {
  // Each slot maps a weight's own name to the index of the tensor.
  std::array<std::map<std::string, size_t>, kSlots.size()> slots;
  std::vector<size_t> others;

  auto& operator[](Slot slot) { return slots.at(static_cast<size_t>(slot)); }
  const auto& operator[](Slot slot) const { return slots.at(static_cast<size_t>(slot)); }

  // Returns whether any slot has a tensor for the weight `name`.
  bool Has(const std::string& name) const;
  void Erase(const std::string& name);
};

}  // namespace shardkeep
