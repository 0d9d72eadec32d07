// Saves and loads tensors that are in GPU memory.
#pragma once

#include <memory>

namespace shardkeep {

class DeviceMemory;

// Returns the memory of the CUDA device `ordinal`, as a value for TensorOptions::device. Saves and
// loads run after the work that is queued on `stream`, and make that device the thread's current
// one. `stream` is a cudaStream_t that outlives them, or null for the default stream.
//
// This call loads the CUDA plug-in. If it cannot, it throws Error (kUnsupported), which says what
// is missing.
std::shared_ptr<DeviceMemory> OpenCudaMemory(int ordinal, void* stream = nullptr);

}  // namespace shardkeep
