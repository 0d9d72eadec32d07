#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Writes a small HDF5 file in which each tensor of a native checkpoint is one virtual dataset, so
// that h5py reads it whole. Nothing checks what is read through it. It refers to the shards by a
// relative path if they are within its own directory, and otherwise by an absolute one. With
// `overwrite` it replaces an earlier view, and nothing else. Not collective.
void WriteView(const Source& checkpoint, const std::string& path, const Context& context = {},
               bool overwrite = false);

}  // namespace shardkeep
