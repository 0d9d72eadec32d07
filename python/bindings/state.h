// Lets Python list the tensors and objects of a save or a load.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "ckpt/model/state_dict.h"
#include "python/bindings/casters.h"
#include "python/bindings/state_record.h"
#include "python/bindings/torch_memory.h"

namespace shardkeep::python {

using HostArray = nb::ndarray<nb::ro>;

// A StateDict that keeps the memory of its tensors alive.
struct State {
  // Begins a description in `kept`, which may hold that of a save that has ended.
  explicit State(std::shared_ptr<StateRecord> kept = std::make_shared<StateRecord>())
      : record(std::move(kept)), dict(record->dict()), number(record->Restart()) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { record->DropValues(number); }

  // Returns the StateDict of a save, to which nothing more is added.
  const StateDict& Finished() const {
    record->Finish();
    return dict;
  }

  // Returns the device, whose tensors are `tensors`, the one DeviceTensors of this state.
  TorchMemory& DeviceFor(const nb::object& tensors);

  std::shared_ptr<StateRecord> record;
  StateDict& dict;
  uint64_t number;  // The record numbers its descriptions from 1.
  std::vector<HostArray> arrays;
  std::vector<nb::object> storages;
  // The package's DeviceTensors and the engine's view of it, if any tensor is on a GPU.
  nb::object device_tensors;
  std::shared_ptr<TorchMemory> device;
};

// Adds the classes State and StateRecord to `module`.
void BindState(nb::module_& module);

}  // namespace shardkeep::python
