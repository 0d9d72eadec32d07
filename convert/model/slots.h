// A weight and the optimizer's tensors of its shape, under each framework's names for them.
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

// Before the names of tensors that travel in a Megatron checkpoint, but that Megatron has no use
// for.
inline constexpr std::string_view kCarriedPrefix = "hf_extra.";

// "optimizer.state.param.<key>" for a master, and the key alone for a weight.
std::string MegatronName(Slot slot, std::string_view key);

constexpr std::string_view TrainingPrefix(Slot slot) {
  constexpr std::array kPrefixes = {"model.", "optimizer.master.", "optimizer.exp_avg.",
                                    "optimizer.exp_avg_sq."};
  return kPrefixes.at(static_cast<size_t>(slot));
}
std::string TrainingName(Slot slot, std::string_view name);

// A source's tensors, sorted by what they are to the model.
struct SlotTable {
  std::array<std::map<std::string, size_t>, kSlots.size()> slots;  // By the weight's own name.
  std::vector<size_t> others;

  auto& operator[](Slot slot) { return slots.at(static_cast<size_t>(slot)); }
  const auto& operator[](Slot slot) const { return slots.at(static_cast<size_t>(slot)); }

  bool Has(const std::string& name) const;  // In any slot.
  void Erase(const std::string& name);
};

}  // namespace shardkeep
