#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

void BindExporting(nb::module_& module);

}  // namespace shardkeep::python
