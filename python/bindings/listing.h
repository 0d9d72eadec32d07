// Gives Python the names that a checkpoint has, and the containers that they were saved in.
#pragma once

#include <string>
#include <vector>

#include "python/bindings/casters.h"
#include "python/bindings/opened.h"

namespace shardkeep::python {

// Returns three lists, with each tensor's name, record and digest. A record is the result of
// `make_record(dtype, shape, alias_of)`, and tensors that are alike share one.
nb::tuple ListTensors(const Opened& opened, const nb::callable& make_record);

// Returns the name and the digest of each object.
nb::list ListObjects(const Opened& opened);

// Returns the containers that hold `names`, with each name as a leaf, and the names that were NumPy
// arrays.
nb::tuple Nest(const Opened& opened, const std::vector<std::string>& names);

}  // namespace shardkeep::python
