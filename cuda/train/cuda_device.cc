#include "cuda/train/cuda_device.h"

#include <functional>
#include <optional>

#include <fmt/core.h>

#include "cuda/ckpt/cuda_memory.h"
#include "cuda/runtime/check.h"
#include "cuda/train/cuda_collectives.h"
#include "cuda/train/cuda_ops.h"

namespace shardkeep::cuda {
namespace {

class CudaDevice final : public train::Device {
 public:
  CudaDevice(const CudaSettings& settings, const std::string& name)
      : description_(fmt::format("cuda:{}, {}", settings.ordinal, name)),
        nccl_for_one_rank_(settings.nccl_for_one_rank),
        on_note_(settings.on_note),
        queue_(settings.ordinal, settings.small_grids),
        ring_(queue_),
        ops_(MakeCudaOps(queue_, ring_, settings)),
        memory_(MakeCudaMemory(settings.ordinal, queue_.stream(), settings.small_grids)) {}

  ~CudaDevice() override {
    cudaSetDevice(queue_.ordinal());
    cudaDeviceSynchronize();
  }

  std::string description() const override { return description_; }
  train::Ops& ops() override { return *ops_; }
  std::shared_ptr<DeviceMemory> memory() override { return memory_; }

  void* Allocate(int64_t size_bytes) override {
    cudaStream_t stream = queue_.stream();
    DeviceBytes bytes = NewDeviceBytes(size_bytes);
    Check(cudaMemsetAsync(bytes.get(), 0, size_bytes, stream), "queuing a fill");
    return bytes.release();
  }

  void Free(void* data, int64_t) override {
    // The memory is kept for good if a call that hangs could still write to it.
    if (network_ && network_->HasHungCall()) return;
    cudaSetDevice(queue_.ordinal());
    cudaFree(data);
  }

  void Upload(const void* from, const train::Matrix& to) override {
    ring_.Upload(from, to.data, to.size_bytes());
  }

  Mark Download(const train::Matrix& from, void* to) override {
    return ring_.Download(from.data, to, from.size_bytes());
  }

  bool HasReached(Mark mark) override {
    if (!ring_.HasReached(mark)) return false;
    if (network_) network_->ThrowIfFailed();
    return true;
  }

  void WaitFor(Mark mark) override {
    ring_.WaitFor(mark);
    if (network_) network_->ThrowIfFailed();
  }

  std::unique_ptr<train::Collectives> Connect(Communicator& group, Timeout timeout) override {
    if (group.size() == 1 && !nccl_for_one_rank_) return ConnectAlone(*ops_);
    if (!network_) network_.emplace(queue_, on_note_);
    return ConnectNccl(*network_, group, timeout);
  }

 private:
  std::string description_;
  bool nccl_for_one_rank_;
  std::function<void(const Note&)> on_note_;
  Queue queue_;
  HostRing ring_;
  std::unique_ptr<train::Ops> ops_;
  std::shared_ptr<DeviceMemory> memory_;
  std::optional<Network> network_;
};

}  // namespace

std::unique_ptr<train::Device> MakeCudaDevice(const CudaSettings& settings,
                                              const std::string& name) {
  return std::make_unique<CudaDevice>(settings, name);
}

}  // namespace shardkeep::cuda
