#include <cuda_runtime_api.h>

#include "ckpt/base/fail.h"
#include "ckpt/device/cuda_plugin.h"
#include "cuda/ckpt/cuda_memory.h"
#include "cuda/runtime/check.h"
#include "cuda/train/cuda_device.h"

namespace shardkeep::cuda {
namespace {

// The first compute capability with BF16 tensor cores and asynchronous copies.
constexpr int kOldestArchitecture = 8;

int CountGpus() {
  int count = 0;
  // After an error, CUDA may leave `count` as it was.
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary) {
    Fail(ErrorKind::kUnsupported,
         "there is no NVIDIA driver for CUDA {}.{} here. Install one, or build with an older "
         "toolkit.",
         CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  }
  if (error != cudaSuccess || count == 0) {
    Fail(ErrorKind::kUnsupported, "CUDA finds no GPU: {}. See nvidia-smi and CUDA_VISIBLE_DEVICES.",
         cudaGetErrorString(error == cudaSuccess ? cudaErrorNoDevice : error));
  }
  return count;
}

GpuInfo InfoOf(int ordinal) {
  cudaDeviceProp properties = {};
  Check(cudaGetDeviceProperties(&properties, ordinal), "asking about the GPU");
  GpuInfo info{properties.name, std::string(properties.uuid.bytes, sizeof properties.uuid.bytes)};
  if (properties.major < kOldestArchitecture) {
    info.problem = fmt::format(
        "GPU {} ({}) has compute capability {}.{}, but Shardkeep needs {}.0. Use a newer one.",
        ordinal, info.name, properties.major, properties.minor, kOldestArchitecture);
  }
  return info;
}

GpuInfo RequireGpu(int ordinal) {
  if (const int count = CountGpus(); ordinal < 0 || ordinal >= count) {
    Fail(ErrorKind::kInvalidArgument, "there is no GPU {}: this process sees 0 to {}.", ordinal,
         count - 1);
  }
  GpuInfo info = InfoOf(ordinal);
  if (!info.problem.empty()) throw Error(ErrorKind::kUnsupported, info.problem);
  return info;
}

class Plugin final : public CudaPlugin {
 public:
  std::vector<GpuInfo> ListGpus() const override {
    std::vector<GpuInfo> gpus(CountGpus());
    for (int ordinal = 0; GpuInfo & gpu : gpus) gpu = InfoOf(ordinal++);
    return gpus;
  }

  std::shared_ptr<DeviceMemory> OpenMemory(int ordinal, void* stream) const override {
    RequireGpu(ordinal);
    return MakeCudaMemory(ordinal, static_cast<cudaStream_t>(stream));
  }

  std::unique_ptr<train::Device> OpenDevice(const CudaSettings& settings) const override {
    return MakeCudaDevice(settings, RequireGpu(settings.ordinal).name);
  }
};

}  // namespace
}  // namespace shardkeep::cuda

extern "C" [[gnu::visibility("default")]] const shardkeep::CudaPlugin* SHARDKEEP_CUDA_ENTRY() {
  static constinit const shardkeep::cuda::Plugin plugin;
  return &plugin;
}
