// Matrix products on the GPU, through cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "ckpt/device/cuda_plugin.h"
#include "cuda/runtime/queue.h"
#include "train/device/ops.h"

namespace shardkeep::cuda {

// Implements Ops::MatMul. The algorithm for each kind of product is chosen once, by the library's
// heuristic and not by timing, so that a resumed run makes the same choice. If the library refuses
// or fails a product with the bias as its epilogue, the bias is copied into the output and the
// product is added to it. What the library refuses without an epilogue runs in a slow kernel.
class Blas {
 public:
  Blas(Queue& queue, const CudaSettings& settings);

  void MatMul(const train::Product& product, const train::Matrix& out);

 private:
  using Layout =
      std::unique_ptr<cublasLtMatrixLayoutOpaque_t, Releaser<cublasLtMatrixLayoutDestroy>>;

  struct Plan {
    std::unique_ptr<cublasLtMatmulDescOpaque_t, Releaser<cublasLtMatmulDescDestroy>> operation;
    Layout a;
    Layout b;
    Layout out;
    std::optional<cublasLtMatmulAlgo_t> algorithm;
  };

  // Identifies a kind of product. It has the dtype, rows, columns, stride and alignment of each of
  // a, b, bias and out, and then the transposes.
  using Key = std::array<std::array<int64_t, 5>, 5>;

  static Layout LayoutOf(const train::Matrix& x);
  Plan& PlanFor(const train::Product& product, const train::Matrix& out);
  Plan MakePlan(const train::Product& product, const train::Matrix& out) const;
  bool TryInLibrary(const train::Product& product, const train::Matrix& out);
  void NoteRefusal(const train::Product& product, const train::Matrix& out) const;

  Queue& queue_;
  bool tf32_;
  std::function<void(const Note&)> on_note_;
  DeviceBytes workspace_;
  std::unique_ptr<cublasLtContext, Releaser<cublasLtDestroy>> handle_;
  std::map<Key, Plan> plans_;
};

}  // namespace shardkeep::cuda
