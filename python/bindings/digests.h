#pragma once

#include "python/bindings/casters.h"

namespace shardkeep::python {

void BindDigests(nb::module_& module);

}  // namespace shardkeep::python
