#include "python/bindings/name_table.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace shardkeep::python {

template <typename IsSame>
uint32_t NameTable::Index::FindOrAdd(uint64_t hash, IsSame is_same) {
  if (2 * size_t{count_} >= slots_.size()) Grow();
  // The product's upper half depends on all bits of an address, whose lowest are always 0.
  const auto mixed = static_cast<uint32_t>((hash * 0x9e3779b97f4a7c15) >> 32);
  if (trace_ != nullptr) trace_->Note(&slots_[mixed & (slots_.size() - 1)]);
  for (size_t at = mixed;; ++at) {
    Slot& slot = slots_[at & (slots_.size() - 1)];
    if (slot.end == 0) {
      slot = {mixed, count_ + 1};
      return count_++;
    }
    if (slot.hash == mixed && is_same(slot.end - 1)) return slot.end - 1;
  }
}

void NameTable::Index::Grow() {
  std::vector<Slot> larger(std::max<size_t>(64, 2 * slots_.size()));
  const size_t mask = larger.size() - 1;
  for (const Slot& slot : slots_) {
    if (slot.end == 0) continue;
    size_t at = slot.hash & mask;
    while (larger[at].end != 0) at = (at + 1) & mask;
    larger[at] = slot;
  }
  slots_ = std::move(larger);
}

void NameTable::Index::Clear() {
  std::ranges::fill(slots_, Slot());
  count_ = 0;
}

void NameTable::Clear() {
  names_.clear();
  starts_.resize(1);
  memories_.clear();
  by_name_.Clear();
  by_memory_.Clear();
}

std::string_view NameTable::NameAt(size_t number) const {
  return std::string_view(names_).substr(starts_[number], starts_[number + 1] - starts_[number]);
}

uint32_t NameTable::NumberOf(std::string_view name) {
  const uint32_t number = by_name_.FindOrAdd(std::hash<std::string_view>()(name),
                                             [&](uint32_t each) { return NameAt(each) == name; });
  if (number + 1 == starts_.size()) starts_.push_back(names_.append(name).size());
  return number;
}

bool NameTable::Claim(std::string_view name) {
  const size_t count = starts_.size() - 1;
  return NumberOf(name) == count;
}

std::optional<std::string_view> NameTable::EarlierName(std::string_view name, uintptr_t address,
                                                       uint32_t kind) {
  const uint32_t number = by_memory_.FindOrAdd(address + kind, [&](uint32_t each) {
    return memories_[each].address == address && memories_[each].kind == kind;
  });
  if (number == memories_.size()) {
    // A tensor's name has usually been claimed just before.
    const auto count = static_cast<uint32_t>(starts_.size() - 1);
    const bool is_last = count > 0 && NameAt(count - 1) == name;
    memories_.push_back({address, kind, is_last ? count - 1 : NumberOf(name)});
    return std::nullopt;
  }
  return NameAt(memories_[number].name);
}

}  // namespace shardkeep::python
