#include "train/cpu/cpu_device.h"

#include <cstring>

#include "ckpt/base/fail.h"
#include "train/cpu/cpu_ops.h"
#include "train/cpu/host_collectives.h"
#include "train/cpu/onednn.h"

namespace shardkeep::train {
namespace {

#if defined(__x86_64__)
const Kernels* Avx2Kernels() {
  const bool supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return supported ? &avx2::kKernels : nullptr;
}
bool HasAvx512() { return __builtin_cpu_supports("avx512bw"); }
#else
const Kernels* Avx2Kernels() { return nullptr; }
bool HasAvx512() { return false; }
#endif

class CpuDevice final : public Device {
 public:
  CpuDevice(int threads, const Kernels& kernels, const OneDnn* onednn)
      : description_(fmt::format("cpu, {} thread{}, {}{}", threads, threads == 1 ? "" : "s",
                                 kernels.name, onednn != nullptr ? ", oneDNN" : "")),
        ops_(threads, kernels, onednn) {}

  std::string description() const override { return description_; }
  Ops& ops() override { return ops_; }

  void* Allocate(int64_t size_bytes) override { return AllocateHost(size_bytes); }
  void Free(void* data, int64_t size_bytes) override { FreeHost(data, size_bytes); }

  void Upload(const void* from, const Matrix& to) override {
    if (to.size() > 0) std::memcpy(to.data, from, to.size_bytes());
  }
  Mark Download(const Matrix& from, void* to) override {
    if (from.size() > 0) std::memcpy(to, from.data, from.size_bytes());
    return 0;
  }

  bool HasReached(Mark) override { return true; }
  void WaitFor(Mark) override {}

  std::unique_ptr<Collectives> Connect(Communicator& group, Timeout timeout) override {
    return ConnectHosts(group, timeout);
  }

 private:
  std::string description_;
  CpuOps ops_;
};

}  // namespace

// On a processor with AVX2 but not AVX-512, our own matrix product is faster than oneDNN's.
CpuPaths CpuPaths::Fastest() {
  const bool avx2 = Avx2Kernels() != nullptr;
  return {.avx2 = avx2, .onednn = !avx2 || HasAvx512()};
}

std::unique_ptr<Device> OpenCpuDevice(int threads, CpuPaths paths) {
  if (threads < 1) {
    Fail(ErrorKind::kInvalidArgument, "a CPU device needs at least 1 thread, not {}.", threads);
  }
  const Kernels* kernels = paths.avx2 ? Avx2Kernels() : &portable::kKernels;
  if (kernels == nullptr) Fail(ErrorKind::kUnsupported, "this processor lacks AVX2 or FMA.");
  return std::make_unique<CpuDevice>(threads, *kernels, paths.onednn ? &OneDnn::Get() : nullptr);
}

}  // namespace shardkeep::train
