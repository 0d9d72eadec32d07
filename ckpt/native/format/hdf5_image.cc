#include "ckpt/native/format/hdf5_image.h"

#include <pthread.h>

#include <algorithm>
#include <limits>
#include <mutex>
#include <new>

#if H5_VERSION_GE(1, 13, 2)
#include <H5FDdevelop.h>
#endif

#include "ckpt/base/fail.h"
#include "ckpt/io/file_system.h"
#include "ckpt/native/format/hdf5_access.h"

namespace shardkeep {
namespace {

// The image that the driver writes, or the input that it reads.
struct Backing {
  SparseImage* image = nullptr;
  const Hdf5Input* input = nullptr;
};

// A file driver for libhdf5 over a SparseImage. libhdf5's own "core" driver would allocate the
// payload too.
struct ImageFile : H5FD_t, Backing {
  haddr_t allotted = 0;
};

ImageFile& FileOf(H5FD_t* file) { return *static_cast<ImageFile*>(file); }
const ImageFile& FileOf(const H5FD_t* file) { return *static_cast<const ImageFile*>(file); }

H5FD_t* Open(const char*, unsigned, hid_t access, haddr_t) {
  return new (std::nothrow) ImageFile{{}, *static_cast<const Backing*>(H5Pget_driver_info(access))};
}

// Allocates space in the file, and aligns large datasets. libhdf5's own alignment would hand the
// gaps to later datasets, out of order.
haddr_t Allot(H5FD_t* file, H5FD_mem_t type, hid_t, hsize_t size) {
  constexpr hsize_t kAlignFrom = 64 * kKiB;
  haddr_t address = FileOf(file).allotted;
  if (type == H5FD_MEM_DRAW && size >= kAlignFrom) {
    address = RoundUp(static_cast<int64_t>(address), kDirectAlignment);
  }
  FileOf(file).allotted = address + size;
  return address;
}

herr_t Write(H5FD_t* file, H5FD_mem_t, hid_t, haddr_t address, size_t size, const void* data) {
  try {
    FileOf(file).image->Write(static_cast<int64_t>(address),
                              {static_cast<const std::byte*>(data), size});
    return 0;
  } catch (const std::bad_alloc&) {
    return -1;
  }
}

H5FD_class_t ImageDriver() {
  H5FD_class_t driver = {.fl_map = H5FD_FLMAP_DICHOTOMY};
#if H5_VERSION_GE(1, 13, 2)
  driver.version = H5FD_CLASS_VERSION;
  driver.value = 511;  // The last of the numbers that are reserved for private drivers.
#endif
  driver.name = "shardkeep_image";
  driver.maxaddr = std::numeric_limits<int64_t>::max();
  driver.fc_degree = H5F_CLOSE_WEAK;
  driver.fapl_size = sizeof(Backing);
  driver.open = Open;
  driver.alloc = Allot;
  driver.write = Write;
  driver.close = [](H5FD_t* file) -> herr_t {
    delete &FileOf(file);
    return 0;
  };
  driver.query = [](const H5FD_t*, unsigned long* flags) -> herr_t {
    *flags = H5FD_FEAT_AGGREGATE_METADATA;
    return 0;
  };
  driver.get_eoa = [](const H5FD_t* file, H5FD_mem_t) { return FileOf(file).allotted; };
  driver.set_eoa = [](H5FD_t* file, H5FD_mem_t, haddr_t address) -> herr_t {
    FileOf(file).allotted = address;
    return 0;
  };
  driver.get_eof = [](const H5FD_t* file, H5FD_mem_t) -> haddr_t {
    return FileOf(file).image->size();
  };
  driver.read = [](H5FD_t* file, H5FD_mem_t, hid_t, haddr_t address, size_t size,
                   void* out) -> herr_t {
    FileOf(file).image->Read(static_cast<int64_t>(address), {static_cast<std::byte*>(out), size});
    return 0;
  };
  driver.truncate = [](H5FD_t* file, hid_t, hbool_t) -> herr_t {
    FileOf(file).image->set_size(static_cast<int64_t>(FileOf(file).allotted));
    return 0;
  };
  return driver;
}

H5FD_class_t InputDriver() {
  H5FD_class_t driver = ImageDriver();
  driver.write = [](H5FD_t*, H5FD_mem_t, hid_t, haddr_t, size_t, const void*) { return -1; };
  driver.truncate = nullptr;
  driver.get_eof = [](const H5FD_t* file, H5FD_mem_t) -> haddr_t {
    return FileOf(file).input->size_bytes;
  };
  driver.read = [](H5FD_t* file, H5FD_mem_t, hid_t, haddr_t address, size_t size,
                   void* out) -> herr_t {
    FileOf(file).input->read(static_cast<int64_t>(address), {static_cast<std::byte*>(out), size});
    return 0;
  };
  return driver;
}

// The cache counts bytes on disk, but its entries take many times that in memory.
void LimitMetadataCache(hid_t access) {
  H5AC_cache_config_t config = {.version = H5AC__CURR_CACHE_CONFIG_VERSION};
  CheckHdf5(H5Pget_mdc_config(access, &config));
  config.set_initial_size = true;
  config.initial_size = config.min_size = config.max_size = 512 * kKiB;
  CheckHdf5(H5Pset_mdc_config(access, &config));
}

Hdf5Id AccessThrough(const H5FD_class_t& driver_class, Backing backing) {
  const Hdf5Id driver(H5FDregister(&driver_class));
  Hdf5Id access(H5Pcreate(H5P_FILE_ACCESS));
  CheckHdf5(H5Pset_driver(access, driver, &backing));
  LimitMetadataCache(access);
  return access;
}

constinit std::mutex library_mutex;

void LockLibrary() { library_mutex.lock(); }
void UnlockLibrary() { library_mutex.unlock(); }

// Without these handlers, a child that is forked during a save would hang in libhdf5's exit
// handler.
[[maybe_unused]] const int kForkHandlers =
    pthread_atfork(LockLibrary, UnlockLibrary, UnlockLibrary);

}  // namespace

std::mutex& Hdf5Mutex() { return library_mutex; }

Hdf5Id OpenHdf5Input(const Hdf5Input& input) {
  return Hdf5Id(
      H5Fopen("shardkeep-input", H5F_ACC_RDONLY, AccessThrough(InputDriver(), {.input = &input})));
}

void CheckHdf5(int64_t result) {
  if (result < 0) Fail(ErrorKind::kIo, "libhdf5 could not lay out a file; its report is above.");
}

SparseImage BuildHdf5Image(int64_t dataset_count, const std::function<void(hid_t)>& populate) {
  const std::lock_guard lock(Hdf5Mutex());

  SparseImage image;
  {
    const Hdf5Id access = AccessThrough(ImageDriver(), {.image = &image});
    // The format versions are fixed, so that files stay readable by HDF5 1.10 whichever version
    // wrote them.
    CheckHdf5(H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V110));
    // Large metadata blocks keep the headers together, and so the small tensors too.
    CheckHdf5(
        H5Pset_meta_block_size(access, std::clamp(512 * dataset_count, 2 * kKiB, 256 * kKiB)));
    const Hdf5Id creation(H5Pcreate(H5P_FILE_CREATE));
    CheckHdf5(H5Pset_obj_track_times(creation, false));

    const Hdf5Id file(H5Fcreate("shardkeep-image", H5F_ACC_TRUNC, creation, access));
    populate(file);
    CheckHdf5(H5Fflush(file, H5F_SCOPE_LOCAL));  // Unlike the close, this can report an error.
  }
  return image;
}

}  // namespace shardkeep
