#include "convert/hdf5/hdf5.h"

#include "ckpt/base/error.h"

namespace shardkeep {

bool IsHdf5File(const ReadableFile&) { return false; }

SourcePtr OpenHdf5(const std::string&, const Context&) {
  throw Error(ErrorKind::kUnsupported, "this version cannot read HDF5 files.");
}

ExportFile Hdf5Export(std::string, const Source&, const Context&) {
  throw Error(ErrorKind::kUnsupported, "this version cannot write HDF5 files.");
}

}  // namespace shardkeep
