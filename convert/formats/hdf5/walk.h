// Walks an HDF5 file with libhdf5, inside the child process of RunConfined.
#pragma once

#include "convert/formats/hdf5/confinement.h"
#include "convert/formats/hdf5/survey.h"

namespace shardkeep {

// Returns all groups' datasets and attributes in `file`. The caller must still check the result, as
// SurveyHdf5 does.
Hdf5Survey WalkHdf5(ConfinedFile& file);

}  // namespace shardkeep
