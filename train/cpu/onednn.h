#pragma once

#include <memory>

#include "train/cpu/kernels.h"
#include "train/cpu/thread_pool.h"
#include "train/device/ops.h"

namespace shardkeep::train {

// Matrix products by oneDNN, which has code for vector and matrix units that Kernels does not use.
// Each thread of a Team calls it for a tile, and it starts no threads of its own. Safe from any
// thread.
class OneDnn {
 public:
  // Loads the library on the first call, since linking it would slow every start of the program.
  // Throws Error (kUnsupported).
  static const OneDnn& Get();

  // As Ops::MatMul, with the bias widened. Returns false, having done nothing, if the product is
  // too small to repay oneDNN's generation of code.
  bool Multiply(const Product& product, const float* bias, const Matrix& out,
                const Kernels& kernels, ThreadPool& pool) const;

 private:
  struct Library;

  OneDnn();

  // sums += op(a) · op(b), or sums = that, for F32 `sums`. False if oneDNN cannot.
  bool TryTile(const Product& tile, const Matrix& sums) const;
  bool MultipliesRightly(DType dtype) const;
  // Throws Error (kUnsupported) if not even F32 can be relied on.
  bool NeedsWidening(DType dtype) const;

  std::unique_ptr<const Library> library_;
};

}  // namespace shardkeep::train
