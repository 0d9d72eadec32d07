#include "cuda/runtime/check.h"

#include "ckpt/base/fail.h"

namespace shardkeep::cuda {

void FailCuda(cudaError_t error, const char* doing) {
  Fail(ErrorKind::kDevice,
       "CUDA failed while {}: {} (error {}). The fault may lie in earlier work; "
       "CUDA_LAUNCH_BLOCKING=1 shows where, and nvidia-smi whether the GPU is sound.",
       doing, cudaGetErrorString(error), static_cast<int>(error));
}

}  // namespace shardkeep::cuda
