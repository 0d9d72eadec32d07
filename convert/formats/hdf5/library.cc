#include "convert/formats/hdf5/library.h"

#include <limits>
#include <new>

#if H5_VERSION_GE(1, 13, 2)
#include <H5FDdevelop.h>
#endif

#include "ckpt/base/fail.h"

namespace shardkeep {
namespace {

struct DriverSettings {
  const Hdf5Input* input = nullptr;
};

// A file that is open in the driver.
struct DriverFile : H5FD_t, DriverSettings {
  haddr_t allotted = 0;
};

DriverFile& FileOf(H5FD_t* file) { return *static_cast<DriverFile*>(file); }
const DriverFile& FileOf(const H5FD_t* file) { return *static_cast<const DriverFile*>(file); }

H5FD_class_t InputDriver() {
  H5FD_class_t driver = {.fl_map = H5FD_FLMAP_DICHOTOMY};
#if H5_VERSION_GE(1, 13, 2)
  driver.version = H5FD_CLASS_VERSION;
  driver.value = 511;  // The last of the numbers that are reserved for private drivers.
#endif
  driver.name = "shardkeep_input";
  driver.maxaddr = std::numeric_limits<int64_t>::max();
  driver.fc_degree = H5F_CLOSE_WEAK;
  driver.fapl_size = sizeof(DriverSettings);
  driver.open = [](const char*, unsigned, hid_t access, haddr_t) -> H5FD_t* {
    return new (std::nothrow)
        DriverFile{{}, *static_cast<const DriverSettings*>(H5Pget_driver_info(access))};
  };
  driver.close = [](H5FD_t* file) -> herr_t {
    delete &FileOf(file);
    return 0;
  };
  driver.get_eoa = [](const H5FD_t* file, H5FD_mem_t) { return FileOf(file).allotted; };
  driver.set_eoa = [](H5FD_t* file, H5FD_mem_t, haddr_t address) -> herr_t {
    FileOf(file).allotted = address;
    return 0;
  };
  driver.get_eof = [](const H5FD_t* file, H5FD_mem_t) -> haddr_t {
    return FileOf(file).input->size_bytes;
  };
  driver.read = [](H5FD_t* file, H5FD_mem_t, hid_t, haddr_t address, size_t size,
                   void* out) -> herr_t {
    FileOf(file).input->read(static_cast<int64_t>(address), {static_cast<std::byte*>(out), size});
    return 0;
  };
  driver.write = [](H5FD_t*, H5FD_mem_t, hid_t, haddr_t, size_t, const void*) { return -1; };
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

}  // namespace

void CheckHdf5(int64_t result) {
  if (result < 0) Fail(ErrorKind::kIo, "libhdf5 could not read the file.");
}

Hdf5Id OpenHdf5Input(const Hdf5Input& input) {
  const H5FD_class_t driver_class = InputDriver();
  const Hdf5Id driver(H5FDregister(&driver_class));
  const Hdf5Id access(H5Pcreate(H5P_FILE_ACCESS));
  const DriverSettings settings{&input};
  CheckHdf5(H5Pset_driver(access, driver, &settings));
  LimitMetadataCache(access);
  return Hdf5Id(H5Fopen("shardkeep-input", H5F_ACC_RDONLY, access));
}

}  // namespace shardkeep
