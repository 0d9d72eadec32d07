#pragma once

#include <memory>

namespace shardkeep {

class DeviceMemory;

// For TensorOptions::device: the memory of the CUDA device `ordinal`. Saves and loads run after the
// work that is queued on `stream`, a cudaStream_t that outlives them; null is the default stream.
// They make that device the thread's current one.
//
// Loads the CUDA plug-in. Throws Error (kUnsupported), saying what is missing, if it cannot.
std::shared_ptr<DeviceMemory> OpenCudaMemory(int ordinal, void* stream = nullptr);

}  // namespace shardkeep
