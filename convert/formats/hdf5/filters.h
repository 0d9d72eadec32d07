// Undoes the filters that HDF5 applies to chunks: gzip, shuffle, Fletcher-32 and h5py's LZF.
#pragma once

#include <string>

#include "convert/formats/hdf5/survey.h"

namespace shardkeep {

// Returns a phrase for `filter` to use in messages, such as "filter 'blosc' (32001)".
std::string DescribeFilter(const Hdf5Filter& filter);

// Returns the first filter of `array` that Shardkeep cannot undo and that was applied to some
// chunk, or null if there is none.
const Hdf5Filter* FindUnknownFilter(const Hdf5Array& array);

// Returns whether undoing the filters of `chunk` also verifies a checksum of its bytes.
bool HasChecksum(const Hdf5Array& array, const Hdf5Chunk& chunk);

// Decodes `stored`, the bytes of `chunk` in the file, into `array.ChunkBytes()` bytes. Throws Error
// (kCorrupt) with a clause that says what is wrong.
std::string UndoFilters(const Hdf5Array& array, const Hdf5Chunk& chunk, std::string stored);

}  // namespace shardkeep
