#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

// StepWatcher.
void BindWatching(nb::module_& module);

}  // namespace shardkeep::python
