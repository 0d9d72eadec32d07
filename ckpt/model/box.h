// Index arithmetic on row-major arrays. Everything here counts elements, not bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// One number per dimension: a shape, a position or strides. A scalar has none.
using Dims = std::vector<int64_t>;

// The elements from `offset` up to `offset + shape`.
struct Box {
  Dims offset;
  Dims shape;

  friend auto operator<=>(const Box&, const Box&) = default;
};

Box WholeBox(const Dims& shape);

int64_t ElementCount(const Dims& shape);

Dims RowMajorStrides(const Dims& shape);

// How far `position` lies from `origin` in an array with these strides.
int64_t Distance(const Dims& origin, const Dims& position, const Dims& strides);

// The row-major index of `position` among the elements of `box`.
int64_t FlatIndex(const Box& box, const Dims& position);

// The reverse.
Dims PositionAt(const Box& box, int64_t index);

// True if `box` has the dimensions of `shape` and lies inside it. Safe on unchecked boxes.
bool FitsIn(const Box& box, const Dims& shape);

// The common elements, if there are any.
std::optional<Box> Intersect(const Box& a, const Box& b);

// For boxes that are not empty: whether Intersect would find any, without its allocations.
bool Overlap(const Box& a, const Box& b);

// The smallest box that holds both.
Box Hull(const Box& a, const Box& b);

// True if the elements of `inner` follow each other in the row-major order of `outer`.
bool IsContiguousIn(const Box& inner, const Box& outer);

// The elements `range` of `box` in row-major order, as at most 2 * ndim - 1 boxes in that order.
// Each is the largest that starts where the last ended. The file format relies on this choice.
std::vector<Box> FlatRangeBoxes(const Box& box, Range range);

// "[768, 2304]"
std::string FormatShape(const Dims& shape);

// "[0:768, 1152:2304]"
std::string FormatBox(const Box& box);

}  // namespace shardkeep
