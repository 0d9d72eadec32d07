#include "ckpt/device/cuda_plugin.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>

#include "ckpt/base/fail.h"
#include "ckpt/device/cuda.h"
#include "ckpt/io/path.h"

#define SHARDKEEP_TEXT_OF(name) #name
#define SHARDKEEP_TEXT(name) SHARDKEEP_TEXT_OF(name)

namespace shardkeep {
namespace {

constexpr const char* kPluginName = "libshardkeep_cuda.so";

std::string ChosenPlugin() {
  const char* path = std::getenv(kCudaPluginVariable);
  return path != nullptr ? path : "";
}

bool HasDriver() { return dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) != nullptr; }

std::string FindPlugin() {
  if (std::string chosen = ChosenPlugin(); !chosen.empty()) return chosen;
  if (!HasDriver()) {
    Fail(ErrorKind::kUnsupported,
         "there is no NVIDIA driver here: libcuda.so.1 was not found. Install one, or give the "
         "container a GPU.");
  }
  std::array<char, PATH_MAX> program = {};
  const bool is_known = readlink("/proc/self/exe", program.data(), program.size() - 1) > 0;
  const std::string programs = is_known ? ParentPath(program.data()) : "";
  const std::string beside = JoinPath(programs, kPluginName);
  for (const std::string& directory : {programs, JoinPath(programs, "../lib/shardkeep"),
                                       std::string(SHARDKEEP_PLUGIN_DIRECTORY)}) {
    const std::string path = JoinPath(directory, kPluginName);
    if (directory.starts_with('/') && access(path.c_str(), F_OK) == 0) return path;
  }
  Fail(ErrorKind::kUnsupported,
       "{}: the CUDA plug-in is missing. Build Shardkeep with nvcc, cuBLAS and NCCL in reach, or "
       "name the file in {}.",
       beside, kCudaPluginVariable);
}

}  // namespace

bool MayHaveCuda() { return !ChosenPlugin().empty() || HasDriver(); }

const CudaPlugin& LoadCudaPlugin() {
  const std::string path = FindPlugin();
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    Fail(ErrorKind::kUnsupported,
         "{}: the CUDA plug-in cannot be loaded: {}. Put the libraries that it needs on "
         "LD_LIBRARY_PATH.",
         path, dlerror());
  }
  void* const entry = dlsym(library, SHARDKEEP_TEXT(SHARDKEEP_CUDA_ENTRY));
  if (entry == nullptr) {
    Fail(ErrorKind::kUnsupported,
         "{}: this is not the CUDA plug-in of this version of Shardkeep. Build the two together.",
         path);
  }
  return *reinterpret_cast<const CudaPlugin* (*)()>(entry)();
}

std::shared_ptr<DeviceMemory> OpenCudaMemory(int ordinal, void* stream) {
  return LoadCudaPlugin().OpenMemory(ordinal, stream);
}

}  // namespace shardkeep
