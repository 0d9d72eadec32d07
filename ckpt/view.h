// Lets HDF5 tools read the whole tensors of a sharded checkpoint.
#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Writes a small HDF5 file at `path`, in which each tensor of the native `checkpoint` is one
// virtual dataset, so that h5py reads it whole. Nothing checks what is read through this view. It
// refers to the shards by a relative path if they are within its own directory, and otherwise by an
// absolute one. With `overwrite` it replaces an earlier view, but no other file. This call is not
// collective.
void WriteView(const Source& checkpoint, const std::string& path, const Context& context = {},
               bool overwrite = false);

}  // namespace shardkeep
