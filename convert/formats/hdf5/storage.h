// Finds where a dataset's values lie in its file. These functions call libhdf5 on untrusted files,
// so use them only within RunConfined.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/formats/hdf5/confinement.h"
#include "convert/formats/hdf5/survey.h"

namespace shardkeep {

// Returns the filters of a dataset, given its creation `properties`.
std::vector<Hdf5Filter> FiltersOf(hid_t properties);

// Returns the bytes of the file that hold a contiguous `dataset`, or nothing if it has no storage.
std::optional<Range> ContiguousBytes(hid_t dataset);

// Fills in the layout of `array`, and where its values lie, from `dataset` and its creation
// `properties`. The path, dtype and shape of `array` must be set already.
void FindStorage(ConfinedFile& file, hid_t dataset, hid_t properties, Hdf5Array& array);

}  // namespace shardkeep
