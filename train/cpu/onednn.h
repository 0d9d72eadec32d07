// Large matrix products on the CPU, through the oneDNN library.
#pragma once

#include <memory>

#include "train/cpu/kernels.h"
#include "train/cpu/thread_pool.h"
#include "train/device/ops.h"

namespace shardkeep::train {

// Multiplies matrices with oneDNN, which has code for vector and matrix units that Kernels does not
// use. Each thread of a ThreadPool calls the library for one tile, and the library starts no
// threads of its own. Any thread may use this class.
class OneDnn {
 public:
  // Returns the singleton. The first call loads the library, since linking it would slow every
  // start of the program. Throws Error (kUnsupported) if it cannot be loaded.
  static const OneDnn& Get();

  // Computes what Ops::MatMul does, with the product's bias given as floats in `bias`, which may be
  // null. Returns false, having done nothing, if the product is too small to repay the time that
  // oneDNN takes to generate code. Throws Error (kUnsupported) if oneDNN fails, or fails its
  // self-test.
  bool Multiply(const Product& product, const float* bias, const Matrix& out,
                const Kernels& kernels, ThreadPool& pool) const;

 private:
  struct Library;

  OneDnn();

  // Computes the product of `tile` into the F32 matrix `sums`, or adds it if `tile.accumulate` is
  // set. Returns false if oneDNN cannot compute it.
  bool TryTile(const Product& tile, const Matrix& sums) const;
  bool MultipliesRightly(DType dtype) const;
  // Returns whether operands of `dtype` must be widened to F32 first. Throws Error (kUnsupported)
  // if oneDNN gets even F32 products wrong on this processor.
  bool NeedsWidening(DType dtype) const;

  std::unique_ptr<const Library> library_;
};

}  // namespace shardkeep::train
