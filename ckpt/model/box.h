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

// A rectangular part of a tensor: the elements from `offset` up to, but not including, `offset +
// shape`.
struct Box {
  Dims offset;
  Dims shape;

  friend auto operator<=>(const Box&, const Box&) = default;
};

Box WholeBox(const Dims& shape);

int64_t ElementCount(const Dims& shape);

Dims RowMajorStrides(const Dims& shape);

// Returns how many elements `position` lies from `origin`, in an array with these `strides`.
int64_t Distance(const Dims& origin, const Dims& position, const Dims& strides);

// Returns the row-major index of `position` among the elements of `box`.
int64_t FlatIndex(const Box& box, const Dims& position);

// Returns the position of the element of `box` that has the row-major `index`.
Dims PositionAt(const Box& box, int64_t index);

// Returns whether `box` has the dimensions of `shape` and lies inside it. It is safe to call on a
// box that has not been checked.
bool FitsIn(const Box& box, const Dims& shape);

// Returns the elements that `a` and `b` have in common, if there are any.
std::optional<Box> Intersect(const Box& a, const Box& b);

// Returns whether `a` and `b`, which must not be empty, have an element in common. Unlike
// Intersect, it does not allocate.
bool Overlap(const Box& a, const Box& b);

// Returns the smallest box that holds both `a` and `b`.
Box Hull(const Box& a, const Box& b);

// Returns whether the elements of `inner` follow each other in the row-major order of `outer`.
bool IsContiguousIn(const Box& inner, const Box& outer);

// Returns the elements of `box` whose row-major indices are `range`, as at most 2 * ndim - 1 boxes
// in that order. Each box is the largest that starts where the last ended. The file format relies
// on this choice.
std::vector<Box> FlatRangeBoxes(const Box& box, Range range);

// Returns text such as "[768, 2304]".
std::string FormatShape(const Dims& shape);

// Returns text such as "[0:768, 1152:2304]".
std::string FormatBox(const Box& box);

}  // namespace shardkeep
