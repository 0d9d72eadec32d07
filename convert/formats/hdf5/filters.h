// Undoing HDF5's filters: gzip, shuffle, Fletcher-32 and h5py's LZF.
#pragma once

#include <string>

#include "convert/formats/hdf5/survey.h"

namespace shardkeep {

// "filter 'blosc' (32001)"
std::string DescribeFilter(const Hdf5Filter& filter);

// The first of the array's filters that cannot be undone and that some chunk has, or null.
const Hdf5Filter* FindUnknownFilter(const Hdf5Array& array);

// Whether undoing the chunk's filters checks its bytes.
bool HasChecksum(const Hdf5Array& array, const Hdf5Chunk& chunk);

// Returns ChunkBytes() bytes. Throws Error (kCorrupt) with a clause that says what is wrong.
std::string UndoFilters(const Hdf5Array& array, const Hdf5Chunk& chunk, std::string stored);

}  // namespace shardkeep
