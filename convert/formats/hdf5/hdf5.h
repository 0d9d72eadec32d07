// Plain HDF5 files: one dataset for each tensor.
#pragma once

#include <string>

#include "convert/containers/export_file.h"

namespace shardkeep {

// By its signature, which may follow a user block.
bool IsHdf5File(const ReadableFile& file);

SourcePtr OpenHdf5(const std::string& path, const Context& context);

// The source is borrowed. The file holds all of it.
ExportFile Hdf5Export(std::string name, const Source& source);

}  // namespace shardkeep
