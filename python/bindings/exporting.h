// Exports the weights of a live model, for shardkeep.export.
#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

// Adds the function export and its helpers to `module`.
void BindExporting(nb::module_& module);

}  // namespace shardkeep::python
