#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

// What the commands verify, diff and convert do.
void BindTools(nb::module_& module);

}  // namespace shardkeep::python
