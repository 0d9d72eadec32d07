// Lets Python list the tensors and objects of a save or a load.
#pragma once

#include <memory>
#include <vector>

#include "ckpt/model/state_dict.h"
#include "python/bindings/casters.h"
#include "python/bindings/torch_memory.h"

namespace shardkeep::python {

using HostArray = nb::ndarray<nb::ro>;

// A StateDict that keeps the memory of its tensors alive.
struct State {
  StateDict dict;
  std::vector<HostArray> arrays;
  // The package's DeviceTensors and the engine's view of it, if any tensor is on a GPU.
  nb::object device_tensors;
  std::shared_ptr<TorchMemory> device;
};

// Adds the class State to `module`.
void BindState(nb::module_& module);

}  // namespace shardkeep::python
