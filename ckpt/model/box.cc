#include "ckpt/model/box.h"

#include <algorithm>

#include <fmt/core.h>

namespace shardkeep {

Box WholeBox(const Dims& shape) { return {Dims(shape.size(), 0), shape}; }

int64_t ElementCount(const Dims& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

Dims RowMajorStrides(const Dims& shape) {
  Dims strides(shape.size());
  int64_t stride = 1;
  for (size_t d = shape.size(); d-- > 0;) {
    strides[d] = stride;
    stride *= shape[d];
  }
  return strides;
}

int64_t Distance(const Dims& origin, const Dims& position, const Dims& strides) {
  int64_t distance = 0;
  for (size_t d = 0; d < origin.size(); ++d) distance += (position[d] - origin[d]) * strides[d];
  return distance;
}

int64_t FlatIndex(const Box& box, const Dims& position) {
  int64_t index = 0;
  for (size_t d = 0; d < position.size(); ++d) {
    index = index * box.shape[d] + (position[d] - box.offset[d]);
  }
  return index;
}

Dims PositionAt(const Box& box, int64_t index) {
  Dims position = box.offset;
  for (size_t d = position.size(); d-- > 0; index /= box.shape[d])
    position[d] += index % box.shape[d];
  return position;
}

bool FitsIn(const Box& box, const Dims& shape) {
  if (box.offset.size() != shape.size() || box.shape.size() != shape.size()) return false;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (box.offset[d] < 0 || box.shape[d] < 0 || box.offset[d] > shape[d] ||
        box.shape[d] > shape[d] - box.offset[d]) {
      return false;
    }
  }
  return true;
}

std::optional<Box> Intersect(const Box& a, const Box& b) {
  Box common = a;
  for (size_t d = 0; d < a.shape.size(); ++d) {
    common.offset[d] = std::max(a.offset[d], b.offset[d]);
    common.shape[d] =
        std::min(a.offset[d] + a.shape[d], b.offset[d] + b.shape[d]) - common.offset[d];
    if (common.shape[d] <= 0) return std::nullopt;
  }
  return common;
}

bool Overlap(const Box& a, const Box& b) {
  for (size_t d = 0; d < a.shape.size(); ++d) {
    if (a.offset[d] >= b.offset[d] + b.shape[d] || b.offset[d] >= a.offset[d] + a.shape[d])
      return false;
  }
  return true;
}

Box Hull(const Box& a, const Box& b) {
  Box hull = a;
  for (size_t d = 0; d < a.shape.size(); ++d) {
    hull.offset[d] = std::min(a.offset[d], b.offset[d]);
    hull.shape[d] = std::max(a.offset[d] + a.shape[d], b.offset[d] + b.shape[d]) - hull.offset[d];
  }
  return hull;
}

bool IsContiguousIn(const Box& inner, const Box& outer) {
  size_t d = 0;
  while (d < inner.shape.size() && inner.shape[d] == 1) ++d;
  for (++d; d < inner.shape.size(); ++d) {
    if (inner.shape[d] != outer.shape[d]) return false;
  }
  return true;
}

std::vector<Box> FlatRangeBoxes(const Box& box, Range range) {
  if (range.empty()) return {};
  if (box.shape.empty()) return {box};
  const Dims strides = RowMajorStrides(box.shape);
  std::vector<Box> boxes;
  while (!range.empty()) {
    Box& next = boxes.emplace_back(box);
    for (size_t d = 0;; ++d) {
      const int64_t index = range.begin / strides[d] % box.shape[d];
      next.offset[d] += index;
      next.shape[d] = 1;
      if (range.begin % strides[d] == 0 && range.size() >= strides[d]) {
        next.shape[d] = std::min(range.size() / strides[d], box.shape[d] - index);
        range.begin += next.shape[d] * strides[d];
        break;
      }
    }
  }
  return boxes;
}

std::string FormatShape(const Dims& shape) {
  std::string out;
  for (const int64_t extent : shape) out += fmt::format("{}{}", out.empty() ? "" : ", ", extent);
  return fmt::format("[{}]", out);
}

std::string FormatBox(const Box& box) {
  std::string out;
  for (size_t d = 0; d < box.shape.size(); ++d) {
    out += fmt::format("{}{}:{}", d == 0 ? "" : ", ", box.offset[d], box.offset[d] + box.shape[d]);
  }
  return fmt::format("[{}]", out);
}

}  // namespace shardkeep
