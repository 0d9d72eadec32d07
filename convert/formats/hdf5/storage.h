// Where a dataset's values lie. Use within RunConfined only.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/formats/hdf5/confinement.h"
#include "convert/formats/hdf5/survey.h"

namespace shardkeep {

// `properties` are those of a dataset's creation.
std::vector<Hdf5Filter> FiltersOf(hid_t properties);

// The place of a contiguous dataset, if it has one.
std::optional<Range> ContiguousBytes(hid_t dataset);

// Sets the layout of `array`, given its path, dtype and shape.
void FindStorage(ConfinedFile& file, hid_t dataset, hid_t properties, Hdf5Array& array);

}  // namespace shardkeep
