#include "ckpt/model/tiling.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardkeep {

Tiling::Tiling(Box box, DType dtype, int64_t max_bytes) : box_(std::move(box)) {
  if (ElementCount(box_.shape) == 0) return;
  size_ = 1;
  if (box_.shape.empty()) return;

  const Dims strides = RowMajorStrides(box_.shape);
  const int64_t pack = ElementsPerPack(dtype);
  const int64_t max_elements = std::max<int64_t>(1, max_bytes * 8 / BitsPerElement(dtype));
  while (strides[dim_] > max_elements && strides[dim_] % pack == 0) size_ *= box_.shape[dim_++];
  const int64_t granule = std::max<int64_t>(1, pack / std::gcd(pack, strides[dim_]));
  step_ = std::max(granule, RoundDown(max_elements / strides[dim_], granule));
  size_ *= CeilDiv(box_.shape[dim_], step_);
}

Box Tiling::operator[](int64_t index) const {
  Box tile = box_;
  if (tile.shape.empty()) return tile;
  const int64_t steps = CeilDiv(box_.shape[dim_], step_);
  const int64_t begin = index % steps * step_;
  tile.offset[dim_] += begin;
  tile.shape[dim_] = std::min(step_, box_.shape[dim_] - begin);
  index /= steps;
  for (size_t d = dim_; d-- > 0;) {
    tile.offset[d] += index % box_.shape[d];
    tile.shape[d] = 1;
    index /= box_.shape[d];
  }
  return tile;
}

}  // namespace shardkeep
