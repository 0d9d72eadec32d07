#include "cuda/ckpt/cuda_memory.h"

#include <algorithm>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/device/device_memory.h"
#include "cuda/kernels/checkpoint.h"
#include "cuda/runtime/check.h"

namespace shardkeep::cuda {
namespace {

// Strided bytes pass through a device buffer of this size. Gathering them there takes a small part
// of the time that they need to cross the bus.
constexpr int64_t kGatherBytes = 16 * kMiB;

void ForGathers(Range positions, const std::function<void(Range)>& body) {
  for (int64_t begin = positions.begin; begin < positions.end; begin += kGatherBytes) {
    body({begin, std::min(positions.end, begin + kGatherBytes)});
  }
}

// Represents all the work that is on a queue when this object is made. Wait calls `deliver` once
// that work has finished.
class QueuedWork final : public DeviceMemory::Work {
 public:
  QueuedWork(const Queue& queue, std::function<void()> deliver)
      : ordinal_(queue.ordinal()), deliver_(std::move(deliver)) {
    Check(cudaEventRecord(end_.get(), queue.stream()), "queuing a copy");
  }
  ~QueuedWork() override {
    if (is_awaited_) return;
    cudaSetDevice(ordinal_);
    cudaEventSynchronize(end_.get());
  }

  void Wait() override {
    if (std::exchange(is_awaited_, true)) return;
    UseDevice(ordinal_);
    Check(cudaEventSynchronize(end_.get()), "copying a checkpoint's bytes");
    if (deliver_) deliver_();
  }

 private:
  int ordinal_;
  Event end_ = NewEvent();
  std::function<void()> deliver_;
  bool is_awaited_ = false;
};

class CudaMemory final : public DeviceMemory {
 public:
  CudaMemory(int ordinal, cudaStream_t caller, bool small_grids)
      : caller_(caller), copies_(ordinal, small_grids), digests_(ordinal, small_grids) {}

  void OrderAfterCaller() override {
    const std::lock_guard lock(mutex_);
    UseDevice(copies_.ordinal());
    Check(cudaEventRecord(caller_place_.get(), caller_), "marking the caller's stream");
    Check(cudaStreamWaitEvent(copies_.stream(), caller_place_.get(), 0), "ordering streams");
    Check(cudaStreamWaitEvent(digests_.stream(), caller_place_.get(), 0), "ordering streams");
  }

  std::shared_ptr<void> Pin(MutableByteSpan host) override {
    const int ordinal = copies_.ordinal();
    UseDevice(ordinal);
    const cudaError_t error = cudaHostRegister(host.data(), host.size(), cudaHostRegisterPortable);
    if (error != cudaSuccess) {
      Fail(ErrorKind::kDevice,
           "CUDA cannot pin {} MiB of host memory: {}. Free some, or use a blocking save, which "
           "needs little.",
           CeilDiv(std::ssize(host), kMiB), cudaGetErrorString(error));
    }
    return {host.data(), [ordinal](void* data) {
              cudaSetDevice(ordinal);
              cudaHostUnregister(data);
            }};
  }

  std::unique_ptr<Work> StartCopies(Direction direction,
                                    std::span<const DeviceCopy> copies) override {
    return Start(copies_, {}, [&] {
      for (const DeviceCopy& copy : copies) QueueCopy(direction, copy);
    });
  }

  std::unique_ptr<Work> StartDigests(std::span<const DeviceDigest> boxes,
                                     std::span<uint64_t> terms) override {
    const std::shared_ptr<Terms> room = TakeTerms(std::ssize(boxes));
    const auto deliver = [room, terms] {
      std::copy_n(reinterpret_cast<uint64_t*>(room->on_host.get()), terms.size(), terms.begin());
    };
    return Start(digests_, deliver, [&] {
      auto* term = reinterpret_cast<uint64_t*>(room->on_device.get());
      Check(cudaMemsetAsync(term, 0, terms.size_bytes(), digests_.stream()), "queuing checksums");
      for (const DeviceDigest& box : boxes) QueueDigest(box, term++);
      Check(cudaMemcpyAsync(room->on_host.get(), room->on_device.get(), terms.size_bytes(),
                            cudaMemcpyDeviceToHost, digests_.stream()),
            "queuing checksums");
    });
  }

 private:
  struct Terms {
    int64_t count = 0;
    DeviceBytes on_device;
    PinnedBytes on_host;
  };

  std::unique_ptr<Work> Start(Queue& queue, std::function<void()> deliver,
                              const std::function<void()>& enqueue) {
    const std::lock_guard lock(mutex_);
    try {
      UseDevice(queue.ordinal());
      enqueue();
      return std::make_unique<QueuedWork>(queue, std::move(deliver));
    } catch (...) {
      // Work that was queued before the failure must end first, since the caller may free the
      // memory that it uses.
      cudaStreamSynchronize(queue.stream());
      throw;
    }
  }

  void Transfer(Direction direction, std::byte* device, std::byte* host, int64_t size_bytes) {
    const bool to_host = direction == Direction::kToHost;
    Check(cudaMemcpyAsync(to_host ? host : device, to_host ? device : host, size_bytes,
                          to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice,
                          copies_.stream()),
          "queuing a copy of device memory");
  }

  void QueueCopy(Direction direction, const DeviceCopy& copy) {
    if (copy.layout.loops.empty()) {
      Transfer(direction, copy.data + copy.positions.begin, copy.host, copy.positions.size());
      return;
    }
    auto* const dense = copies_.Scratch<std::byte>(kGatherBytes);
    ForGathers(copy.positions, [&](Range part) {
      if (direction == Direction::kToHost) Gather(copies_, copy.data, copy.layout, part, dense);
      Transfer(direction, dense, copy.host + (part.begin - copy.positions.begin), part.size());
      if (direction == Direction::kToDevice) Scatter(copies_, dense, copy.data, copy.layout, part);
    });
  }

  void QueueDigest(const DeviceDigest& box, uint64_t* term) {
    const bool is_first = !tables_;
    if (is_first) tables_ = NewDeviceBytes(CrcTablesBytes());
    auto* const tables = reinterpret_cast<CrcTables*>(tables_.get());
    if (is_first) FillCrcTables(digests_, tables);
    if (box.layout.loops.empty()) {
      AddDigestTerm(digests_, tables, box, {0, box.size_bytes}, box.data, term);
      return;
    }
    auto* const dense = digests_.Scratch<std::byte>(kGatherBytes);
    ForGathers({0, box.size_bytes}, [&](Range part) {
      Gather(digests_, box.data, box.layout, part, dense);
      AddDigestTerm(digests_, tables, box, part, dense, term);
    });
  }

  // Returns buffers for `count` checksum terms. They are kept for later saves, since freeing them
  // would wait for the caller's stream.
  std::shared_ptr<Terms> TakeTerms(int64_t count) {
    const std::lock_guard lock(mutex_);
    for (const std::shared_ptr<Terms>& terms : terms_) {
      if (terms.use_count() == 1 && terms->count >= count) return terms;
    }
    UseDevice(digests_.ordinal());
    const int64_t size_bytes = count * static_cast<int64_t>(sizeof(uint64_t));
    return terms_.emplace_back(std::make_shared<Terms>(
        Terms{count, NewDeviceBytes(size_bytes), NewPinnedBytes(size_bytes)}));
  }

  std::mutex mutex_;
  cudaStream_t caller_;
  DeviceBytes tables_;
  std::vector<std::shared_ptr<Terms>> terms_;
  Queue copies_;
  Queue digests_;
  Event caller_place_ = NewEvent();
};

}  // namespace

std::shared_ptr<DeviceMemory> MakeCudaMemory(int ordinal, cudaStream_t caller, bool small_grids) {
  return std::make_shared<CudaMemory>(ordinal, caller, small_grids);
}

}  // namespace shardkeep::cuda
