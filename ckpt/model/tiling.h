// Divides a box into parts of bounded size.
#pragma once

#include <cstdint>

#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"

namespace shardkeep {

// Divides a box into tiles for streaming: boxes that follow each other in its row-major order and
// hold whole bytes. They have at most `max_bytes`, except where a packed dtype has no byte boundary
// that close.
class Tiling {
 public:
  Tiling(Box box, DType dtype, int64_t max_bytes);

  int64_t size() const { return size_; }
  Box operator[](int64_t index) const;

 private:
  Box box_;
  size_t dim_ = 0;    // Tiles have extent 1 before this dimension, and are whole after it.
  int64_t step_ = 1;  // The tiles' extent along `dim_`.
  int64_t size_ = 0;
};

}  // namespace shardkeep
