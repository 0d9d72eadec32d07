// Has libhdf5 lay out a file in memory, so that it never touches a disk itself.
#pragma once

#include <cstdint>
#include <functional>

#include <hdf5.h>

#include "ckpt/native/format/sparse_image.h"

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

// Creates an HDF5 file, lets `populate` add about `dataset_count` datasets to it, and returns its
// bytes. Space for payload is allotted in the order of creation and never written; from 64 KiB up
// it is aligned for direct I/O. Calls take turns, since libhdf5 need not be thread-safe.
SparseImage BuildHdf5Image(int64_t dataset_count, const std::function<void(hid_t file)>& populate);

}  // namespace shardkeep
