#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

// Saver, RunManager and their handles.
void BindSaving(nb::module_& module);

}  // namespace shardkeep::python
