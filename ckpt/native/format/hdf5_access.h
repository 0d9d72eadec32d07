// Access to libhdf5, which the reader of other tools' HDF5 files shares with the writer of ours.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>

#include "ckpt/base/bytes.h"
#include "ckpt/native/format/hdf5_image.h"

namespace shardkeep {

// Returns the mutex that must be held during all use of libhdf5, which need not be thread-safe.
// fork() waits for it.
std::mutex& Hdf5Mutex();

// A file that libhdf5 reads through a callback.
struct Hdf5Input {
  int64_t size_bytes = 0;
  // Fills `out` from `offset` on, with zeros past the end of the file. It must not throw.
  std::function<void(int64_t offset, MutableByteSpan out)> read;
};

// Opens `input`, which is borrowed, for reading. The caller must hold Hdf5Mutex().
Hdf5Id OpenHdf5Input(const Hdf5Input& input);

}  // namespace shardkeep
