// Describes the ordinary tensors of a load without running Python code for each of them.
#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

// Adds the class OrdinaryTensors to `module`.
void BindOrdinaryTensors(nb::module_& module);

}  // namespace shardkeep::python
