// Turns the CUDA runtime's error codes into exceptions.
#pragma once

#include <cuda_runtime_api.h>

namespace shardkeep::cuda {

// Throws Error (kDevice) for `error`. `doing` continues the message "CUDA failed while".
[[noreturn]] void FailCuda(cudaError_t error, const char* doing);

inline void Check(cudaError_t error, const char* doing) {
  if (error != cudaSuccess) FailCuda(error, doing);
}

}  // namespace shardkeep::cuda
