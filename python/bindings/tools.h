#pragma once

#include "convert/convert.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

// What the commands verify, diff and convert do.
// Reads the keywords of `convert`, as _tools.py passes them.
ConvertOptions ToConvertOptions(const nb::dict& given);

void BindTools(nb::module_& module);

}  // namespace shardkeep::python
