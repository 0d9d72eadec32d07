// Opens a file with libhdf5, which gets its bytes from a callback. libhdf5 need not be thread-safe,
// so use all of this only within RunConfined.
#pragma once

#include <cstdint>
#include <functional>

#include <hdf5.h>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// Throws Error (kIo) for a negative result of a libhdf5 call.
void CheckHdf5(int64_t result);

// Owns any kind of HDF5 identifier.
class Hdf5Id {
 public:
  explicit Hdf5Id(hid_t id) : id_(id) { CheckHdf5(id); }
  Hdf5Id(Hdf5Id&& other) noexcept : id_(other.id_) { other.id_ = H5I_INVALID_HID; }
  Hdf5Id& operator=(Hdf5Id&&) = delete;
  ~Hdf5Id() {
    if (id_ >= 0) H5Idec_ref(id_);
  }

  operator hid_t() const { return id_; }

 private:
  hid_t id_;
};

// A file that libhdf5 reads through a callback.
struct Hdf5Input {
  int64_t size_bytes = 0;
  // Fills `out` from `offset` on, with zeros past the end of the file. It must not throw.
  std::function<void(int64_t offset, MutableByteSpan out)> read;
};

// Opens `input`, which is borrowed, for reading.
Hdf5Id OpenHdf5Input(const Hdf5Input& input);

}  // namespace shardkeep
