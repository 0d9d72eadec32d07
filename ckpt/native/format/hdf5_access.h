// What a reader of other tools' HDF5 files shares with the writer of ours.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>

#include "ckpt/base/bytes.h"
#include "ckpt/native/format/hdf5_image.h"

namespace shardkeep {

// Held during all use of libhdf5, which need not be thread-safe. fork() waits for it.
std::mutex& Hdf5Mutex();

// A file as libhdf5 gets to see it.
struct Hdf5Input {
  int64_t size_bytes = 0;
  // Gives zeros past the end, and does not throw.
  std::function<void(int64_t offset, MutableByteSpan out)> read;
};

// Opens `input`, which is borrowed, for reading. The caller holds the mutex.
Hdf5Id OpenHdf5Input(const Hdf5Input& input);

}  // namespace shardkeep
