// The border between a program and the plug-in of cuda/. Both must come from one build.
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
  std::string id;       // The same in all processes, whichever GPUs each of them sees.
  std::string problem;  // Why it cannot be used, or empty.
};

struct CudaSettings {
  int ordinal = 0;
  bool tf32 = false;  // Products of F32 matrices may round their factors to 11 bits.
  // Groups of one rank use NCCL too, so that a host with one GPU can test the calls.
  bool nccl_for_one_rank = false;
  // Grids are sized as for one multiprocessor, so that small tests go past one grid.
  bool small_grids = false;
  std::function<void(const Note&)> on_note;
};

class CudaPlugin {
 public:
  // By ordinal. Throws Error (kUnsupported) if there is none.
  virtual std::vector<GpuInfo> ListGpus() const = 0;

  virtual std::shared_ptr<DeviceMemory> OpenMemory(int ordinal, void* stream) const = 0;
  virtual std::unique_ptr<train::Device> OpenDevice(const CudaSettings& settings) const = 0;

 protected:
  ~CudaPlugin() = default;
};

// The plug-in's one symbol, `const CudaPlugin* ()`. Raise the number when anything that crosses the
// border changes, train/device/ included.
#define SHARDKEEP_CUDA_ENTRY ShardkeepCudaPlugin2

inline constexpr const char* kCudaPluginVariable = "SHARDKEEP_CUDA_PLUGIN";

// False where CUDA is out of the question, which is far cheaper to learn than loading it is.
bool MayHaveCuda();

// The file that kCudaPluginVariable names, or else the one beside the program or in the build's
// directory. It stays loaded. Throws Error (kUnsupported), saying what is missing.
const CudaPlugin& LoadCudaPlugin();

}  // namespace shardkeep
