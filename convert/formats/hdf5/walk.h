#pragma once

#include "convert/formats/hdf5/confinement.h"
#include "convert/formats/hdf5/survey.h"

namespace shardkeep {

// Goes through all groups, datasets and attributes. The result is yet to be checked.
Hdf5Survey WalkHdf5(ConfinedFile& file);

}  // namespace shardkeep
