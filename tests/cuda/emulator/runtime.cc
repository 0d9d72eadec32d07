// This file has stand-ins for the calls of the CUDA runtime that cuda/ makes.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "tests/cuda/emulator/machine.h"
#include "tests/cuda/emulator/waits.h"

using namespace shardkeep::emulator;

struct CUstream_st {};  // NOLINT(readability-identifier-naming)

struct CUevent_st {  // NOLINT(readability-identifier-naming)
  int device = 0;
  Place place;
};

namespace {

constexpr cudaError_t kRefused = cudaErrorInvalidValue;

// At most this much of a new allocation is filled with NaN, which keeps the large rings and
// workspaces cheap.
constexpr size_t kMostPoisonedBytes = 1 << 20;

cudaError_t NewMemory(void** data, size_t size, int where) {
  const Lock lock = LockMachine();
  ++ThreadCounts().allocations;
  if (std::cmp_greater(size, TheMachine().settings.largest_allocation) ||
      posix_memalign(data, 256, size) != 0) {
    return cudaErrorMemoryAllocation;
  }
  std::memset(*data, 0xff, std::min(size, kMostPoisonedBytes));
  TheMachine().allocations[static_cast<std::byte*>(*data)] = {static_cast<int64_t>(size), where};
  return cudaSuccess;
}

bool Forget(void* data, int where) {
  ++ThreadCounts().allocations;
  return Require(IsAllocated(data, 1, where) &&
                     TheMachine().allocations.erase(static_cast<std::byte*>(data)) == 1,
                 "what is freed was allocated, on the current device");
}

cudaError_t FreeMemory(void* data, int where) {
  Lock lock = LockMachine();
  WaitForDevice(lock, CurrentDevice());
  if (!Forget(data, where)) return kRefused;
  std::free(data);
  return cudaSuccess;
}

int64_t Extent(size_t pitch, size_t width, size_t height) {
  return height == 0 ? 0 : static_cast<int64_t>(pitch * (height - 1) + width);
}

void CountedWait(Lock& lock, const Place& place) {
  ++ThreadCounts().waits;
  if (place.tasks == place.stream->end()) ++ThreadCounts().drains;
  Wait(lock, place);
}

}  // namespace

cudaError_t shardkeep::emulator::StreamWaitEvent(int wait, cudaStream_t stream, cudaEvent_t event,
                                                 unsigned flags) {
  const Lock lock = LockMachine();
  const std::shared_ptr<Stream> waiter = FindStream(stream);
  if (!waiter ||
      !Require(flags == 0 && event->place.stream, "a stream waits for a recorded event")) {
    return kRefused;
  }
  if (!IsSkipped(wait)) Enqueue(*waiter, [place = event->place] { return Advance(place); });
  return cudaSuccess;
}

// The parameters have the names of the toolkit's declarations.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNoDevice ? "no CUDA-capable device is detected" : "the emulator refuses";
}

cudaError_t cudaGetDeviceCount(int* count) {
  const Lock lock = LockMachine();
  if (!TheMachine().settings.has_driver) return cudaErrorInsufficientDriver;
  *count = TheMachine().settings.gpus;
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  const Lock lock = LockMachine();
  if (!Require(device >= 0 && device < TheMachine().settings.gpus, "a device exists")) {
    return cudaErrorInvalidDevice;
  }
  CurrentDevice() = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  const Lock lock = LockMachine();
  *prop = {.name = "emulated GPU"};
  prop->uuid.bytes[0] = static_cast<char>(device);
  prop->major = TheMachine().settings.architecture;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int /*device*/) {
  const Lock lock = LockMachine();
  const bool is_count = attr == cudaDevAttrMultiProcessorCount;
  *value = is_count ? kMultiprocessors : TheMachine().settings.shared_bytes;
  return Require(is_count || attr == cudaDevAttrMaxSharedMemoryPerBlockOptin,
                 "an attribute is known")
             ? cudaSuccess
             : kRefused;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return NewMemory(devPtr, size, CurrentDevice());
}
cudaError_t cudaMallocHost(void** ptr, size_t size) { return NewMemory(ptr, size, kPinned); }
cudaError_t cudaFree(void* devPtr) { return FreeMemory(devPtr, CurrentDevice()); }
cudaError_t cudaFreeHost(void* ptr) { return FreeMemory(ptr, kPinned); }

cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned /*flags*/) {
  const Lock lock = LockMachine();
  ++ThreadCounts().allocations;
  if (std::cmp_greater(size, TheMachine().settings.largest_allocation))
    return cudaErrorMemoryAllocation;
  if (!Require(size > 0 && !IsAllocated(ptr, 1, kPinned), "memory is pinned once")) return kRefused;
  TheMachine().allocations[static_cast<std::byte*>(ptr)] = {static_cast<int64_t>(size), kPinned};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* ptr) {
  const Lock lock = LockMachine();
  return Forget(ptr, kPinned) ? cudaSuccess : kRefused;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int /*priority*/) {
  const Lock lock = LockMachine();
  if (!Require(flags == cudaStreamNonBlocking, "no stream is tied to the default one"))
    return kRefused;
  *pStream = new CUstream_st;
  TheMachine().streams[*pStream] = std::make_shared<Stream>(Stream{CurrentDevice()});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  Lock lock = LockMachine();
  const std::shared_ptr<Stream> state = TheMachine().streams.at(stream);
  Wait(lock, {state, state->end()});
  TheMachine().streams.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock = LockMachine();
  const std::shared_ptr<Stream> state = FindStream(stream);
  if (!state) return kRefused;
  CountedWait(lock, {state, state->end()});
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock = LockMachine();
  WaitForDevice(lock, CurrentDevice());
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st{CurrentDevice()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Lock lock = LockMachine();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock = LockMachine();
  const std::shared_ptr<Stream> state = FindStream(stream);
  if (!state || !Require(event->device == state->device, "an event is of its stream's device")) {
    return kRefused;
  }
  event->place = {state, state->end()};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock = LockMachine();
  const Place& place = event->place;
  return !place.stream || place.stream->done >= place.tasks ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock = LockMachine();
  if (!Require(event->place.stream != nullptr, "the host waits for a recorded event"))
    return kRefused;
  CountedWait(lock, Place(event->place));
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  const Lock lock = LockMachine();
  const std::shared_ptr<Stream> state = FindStream(stream);
  // With memory that is not pinned, a copy would make the host wait.
  const auto is_valid = [=, device = CurrentDevice()] {
    return Require(width <= dpitch && width <= spitch, "a row fits its pitch") &&
           Require(IsAllocated(dst, Extent(dpitch, width, height),
                               kind == cudaMemcpyDeviceToHost ? kPinned : device) &&
                       IsAllocated(src, Extent(spitch, width, height),
                                   kind == cudaMemcpyHostToDevice ? kPinned : device),
                   "a copy lies in device or pinned memory, as its kind says, until it has run");
  };
  if (!state || !is_valid()) return kRefused;
  EnqueueWork(*state, [=] {
    if (!is_valid()) return;
    auto* const to = static_cast<char*>(dst);
    for (size_t row = 0; row < height; ++row) {
      std::memcpy(to + row * dpitch, static_cast<const char*>(src) + row * spitch, width);
    }
    if (kind != cudaMemcpyDeviceToHost) return;
    TheMachine().bytes_to_host += static_cast<int64_t>(width * height);
    if (TheMachine().settings.large_downloads_flip_a_bit && width >= 1024) to[width / 2] ^= 4;
  });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(dst, count, src, count, count, 1, kind, stream);
}

cudaError_t cudaMemset2DAsync(void* devPtr, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
  const Lock lock = LockMachine();
  const std::shared_ptr<Stream> state = FindStream(stream);
  if (!state ||
      !Require(width <= pitch && IsAllocated(devPtr, Extent(pitch, width, height), state->device),
               "a fill lies in device memory")) {
    return kRefused;
  }
  EnqueueWork(*state, [=] {
    for (size_t row = 0; row < height; ++row) {
      std::memset(static_cast<char*>(devPtr) + row * pitch, value, width);
    }
  });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return cudaMemset2DAsync(devPtr, count, value, count, 1, stream);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
