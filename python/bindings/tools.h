// Does for Python what the commands verify, diff and convert do.
#pragma once

#include "convert/convert.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

// Returns the options in `given`, which has the keywords of `convert` as _tools.py passes them.
// Throws Error (kInvalidArgument) for a value that it cannot parse.
ConvertOptions ToConvertOptions(const nb::dict& given);

// Adds the functions verify, diff and convert to `module`.
void BindTools(nb::module_& module);

}  // namespace shardkeep::python
