// Lets Python list the tensors and objects of a save or a load.
#pragma once

#include <vector>

#include "ckpt/model/state_dict.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

using HostArray = nb::ndarray<nb::ro>;

// A StateDict that keeps the memory of its tensors alive.
struct State {
  StateDict dict;
  std::vector<HostArray> arrays;
};

// Adds the class State to `module`.
void BindState(nb::module_& module);

}  // namespace shardkeep::python
