#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

// Opening a checkpoint, reading from it, and Load.
void BindLoading(nb::module_& module);

}  // namespace shardkeep::python
