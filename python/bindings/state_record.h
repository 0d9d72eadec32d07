// Fills a StateDict, and keeps it from one save to the next for as long as the state is the same.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/state_dict.h"
#include "python/bindings/address_trace.h"
#include "python/bindings/name_table.h"
#include "python/bindings/torch_memory.h"

namespace shardkeep::python {

// A StateDict, with the list of the calls that have filled it.
//
// Each save describes its whole state anew, between Restart and Finish. A call that equals the one
// at its place in the list has nothing to do. At the first that differs, the StateDict is made
// again from the calls before it. So it is always what this save's calls alone would have made,
// and nothing needs to know how a state can change.
//
// A record keeps no tensor alive. The methods throw what those of StateDict throw.
class StateRecord {
 public:
  // The pieces of a tensor, apart from where its memory begins.
  struct Layout {
    struct Part {
      Box box;
      Dims strides;
      int64_t offset_bytes = 0;

      bool operator==(const Part&) const = default;
    };

    DType dtype = DType::kF32;
    Dims shape;
    std::vector<Part> parts;
    bool is_on_device = false;

    bool operator==(const Layout&) const = default;
  };

  struct Options {
    bool per_rank = false;
    bool take_first = false;
    bool is_snapshot = false;

    bool operator==(const Options&) const = default;
  };

  // Begins another description, and returns its number. No save may be using the StateDict.
  uint64_t Restart();

  // Returns the number by which AddTensor knows `layout` until the next Restart.
  uint32_t AddLayout(Layout layout);
  void AddTensor(std::string_view name, uint32_t layout, std::byte* data, Options options);
  void AddAlias(std::string_view name, std::string_view target);
  void SetObject(std::string_view name, Value value, Options options);

  // Removes what is left of the last description. Call it before the StateDict is used.
  void Finish();

  // Frees the objects' values, unless a description later than `number` has begun.
  void DropValues(uint64_t number);

  // Returns the device of this description, whose tensors are the package's DeviceTensors
  // `tensors`. Call it once, before the first tensor on a GPU is added.
  std::shared_ptr<TorchMemory> OpenDevice(nb::handle tensors);

  // A walk that leaves these two here makes the next one faster.
  AddressTrace& trace() { return trace_; }
  NameTable& claims() { return claims_; }

  StateDict& dict() { return dict_; }
  // Returns how often a tensor has been added to a StateDict, in all descriptions together.
  int64_t added_count() const { return added_count_; }

 private:
  struct Call {
    enum class Kind : uint8_t { kTensor, kAlias, kObject };

    Kind kind = Kind::kTensor;
    Options options;
    uint32_t layout = 0;
    size_t name_size = 0;
    size_t target_size = 0;
    std::byte* data = nullptr;

    bool operator==(const Call&) const = default;
  };

  // Passes over the next call of the list and returns true, if it is the given one.
  bool Repeats(const Call& call, std::string_view name, std::string_view target);
  void Append(const Call& call, std::string_view name, std::string_view target, Value value);
  void Apply(const Call& call, std::string_view name, std::string_view target, Value value,
             StateDict& dict);

  StateDict dict_;
  AddressTrace trace_;
  NameTable claims_{&trace_};
  std::shared_ptr<TorchMemory> device_;
  uint64_t number_ = 0;
  int64_t added_count_ = 0;
  std::vector<Layout> layouts_;
  std::vector<Call> calls_;
  std::string names_;  // The name and the target of each call, one after the other.
  // How much of those three the current description has made or repeated.
  size_t layout_count_ = 0;
  size_t call_count_ = 0;
  size_t names_size_ = 0;
};

}  // namespace shardkeep::python
