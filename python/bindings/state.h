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

void BindState(nb::module_& module);

}  // namespace shardkeep::python
