// Reads and writes plain HDF5 files, which have one dataset for each tensor.
#pragma once

#include <string>

#include "convert/containers/export_file.h"

namespace shardkeep {

// Returns whether `file` has HDF5's signature, at its start or after a user block.
bool IsHdf5File(const ReadableFile& file);

SourcePtr OpenHdf5(const std::string& path, const Context& context);

// Returns an HDF5 file called `name` that holds all of `source`, which must outlive the writing.
ExportFile Hdf5Export(std::string name, const Source& source);

}  // namespace shardkeep
