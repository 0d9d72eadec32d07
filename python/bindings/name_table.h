// The names that a state has used, and the first name of each tensor's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "python/bindings/address_trace.h"

namespace shardkeep::python {

// A save looks each tensor up twice while the caller waits. So these are flat hash tables, which
// allocate nothing for an entry.
class NameTable {
 public:
  // `trace` may be null. It must outlive the table.
  explicit NameTable(AddressTrace* trace) : by_name_(trace), by_memory_(trace) {}

  // Forgets everything, but keeps the memory.
  void Clear();

  // Adds `name`. Returns false if it has been added before.
  bool Claim(std::string_view name);

  // Returns the first name that this method has been given with the same `address` and `kind`, if
  // there is one. The result is valid until the next call of a method.
  std::optional<std::string_view> EarlierName(std::string_view name, uintptr_t address,
                                              uint32_t kind);

 private:
  // Finds the entries of a list by their hashes.
  class Index {
   public:
    explicit Index(AddressTrace* trace) : trace_(trace) {}

    void Clear();

    // Returns the number of the entry with `hash` for which `is_same` is true. If there is none,
    // it notes the next number for it, and returns that.
    template <typename IsSame>
    uint32_t FindOrAdd(uint64_t hash, IsSame is_same);

   private:
    struct Slot {
      uint32_t hash = 0;
      uint32_t end = 0;  // One more than the entry's number, or 0 if the slot is free.
    };

    void Grow();

    AddressTrace* trace_;
    std::vector<Slot> slots_;
    uint32_t count_ = 0;
  };

  struct Memory {
    uintptr_t address = 0;
    uint32_t kind = 0;
    uint32_t name = 0;
  };

  // Returns the number of `name`, which is added if it is new.
  uint32_t NumberOf(std::string_view name);
  std::string_view NameAt(size_t number) const;

  std::string names_;
  std::vector<size_t> starts_ = {0};  // Where each name starts, followed by the size of `names_`.
  Index by_name_;
  std::vector<Memory> memories_;
  Index by_memory_;
};

}  // namespace shardkeep::python
