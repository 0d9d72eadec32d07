// The interface between a program and the plug-in that cuda/ builds. Both must come from one build.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/device/device_memory.h"

namespace shardkeep {
namespace train {
class Device;
}  // namespace train

struct GpuInfo {
  std::string name;
  std::string id;  // An id that is the same in all processes, whichever GPUs each of them sees.
  std::string problem;  // The reason that the GPU cannot be used, or empty if it can.
};

struct CudaSettings {
  int ordinal = 0;
  bool tf32 = false;  // Whether products of F32 matrices may round their factors to 11 bits.
  // Whether groups of one rank use NCCL too, so that a host with one GPU can test the calls.
  bool nccl_for_one_rank = false;
  // Whether to size kernel grids as for one multiprocessor, so that even small tests need more than
  // one pass of the grid.
  bool small_grids = false;
  std::function<void(const Note&)> on_note;
};

class CudaPlugin {
 public:
  // Returns the GPUs in the order of their ordinals. Throws Error (kUnsupported) if there is none.
  virtual std::vector<GpuInfo> ListGpus() const = 0;

  virtual std::shared_ptr<DeviceMemory> OpenMemory(int ordinal, void* stream) const = 0;
  virtual std::unique_ptr<train::Device> OpenDevice(const CudaSettings& settings) const = 0;

 protected:
  ~CudaPlugin() = default;
};

// The plug-in's one symbol, `const CudaPlugin* ()`. Raise the number when anything that crosses the
// interface changes, train/device/ included.
#define SHARDKEEP_CUDA_ENTRY ShardkeepCudaPlugin3

inline constexpr const char* kCudaPluginVariable = "SHARDKEEP_CUDA_PLUGIN";

// Returns false if there is no driver and no plug-in was named. That is far cheaper to learn than
// loading CUDA is.
bool MayHaveCuda();

// Loads and returns the plug-in, which then stays loaded. It is the file that kCudaPluginVariable
// names, or else the one beside the program or in the build's directory. Throws Error
// (kUnsupported), which says what is missing.
const CudaPlugin& LoadCudaPlugin();

}  // namespace shardkeep
