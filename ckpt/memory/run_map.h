// Copies a box between two strided arrays.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"
#include "ckpt/model/limits.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// Pairs the bytes of a box in two strided arrays, "from" and "to", as runs that are contiguous in
// both. A position counts the box's own bytes in row-major order, so any part of a copy can be done
// by itself. Offsets count from the box's first element in each array.
class RunMap {
 public:
  struct Loop {
    int64_t count;
    int64_t from_stride;
    int64_t to_stride;
  };

  // Throws Error (kInvalidArgument) if a run of a packed dtype would split a byte.
  RunMap(DType dtype, const Dims& shape, const Dims& from_strides, const Dims& to_strides);

  int64_t size_bytes() const { return size_bytes_; }
  int64_t run_bytes() const { return run_bytes_; }
  // Returns the loops that lead from run to run, innermost first.
  const std::vector<Loop>& loops() const { return loops_; }
  bool is_contiguous() const { return loops_.empty(); }

  // Calls `visit(from_offset, to_offset, size)` for the runs, or parts of them, at `positions`.
  template <typename Visitor>
  void ForEachRun(Range positions, Visitor visit) const {
    if (positions.empty()) return;
    Cursor at = Seek(positions.begin);
    for (int64_t left = positions.size(); left > 0; Advance(at, 0, 1)) {
      const int64_t size = std::min(left, run_bytes_ - at.skip);
      visit(at.from + at.skip, at.to + at.skip, size);
      left -= size;
    }
  }

  // Copies the bytes at `positions`. `from` and `to` each address the byte at `positions.begin` in
  // their array.
  void Copy(Range positions, const std::byte* from, std::byte* to) const;

  int64_t FromOffset(int64_t position) const;
  int64_t ToOffset(int64_t position) const;

  // Returns the number of positions whose offset in "from" is below `from_offset`. "from" must be
  // row-major, though it may be larger than the box.
  int64_t PositionAt(int64_t from_offset) const;
  // Returns the largest number of bytes of "from" between one run and the next. "from" must be
  // row-major.
  int64_t LargestGap() const;

 private:
  struct Cursor {
    std::array<int64_t, kMaxDimensions> index;
    int64_t from;  // `from` and `to` are the offsets at which the current run starts.
    int64_t to;
    int64_t skip;  // The cursor's distance from the start of the current run.
  };

  Cursor Seek(int64_t position) const;

  // Moves `at` to the start of a later run, by `steps` iterations of the loop numbered `loop`. They
  // must not go past that loop's end.
  void Advance(Cursor& at, size_t loop, int64_t steps) const {
    at.skip = 0;
    for (; loop < loops_.size(); ++loop, steps = 1) {
      const bool wraps = at.index[loop] + steps == loops_[loop].count;
      if (wraps) steps = -at.index[loop];
      at.index[loop] += steps;
      at.from += steps * loops_[loop].from_stride;
      at.to += steps * loops_[loop].to_stride;
      if (!wraps) break;
    }
  }

  std::vector<Loop> loops_;
  int64_t run_bytes_ = 1;
  int64_t size_bytes_ = 0;
};

// Returns whether the memory of `piece` is row-major with no gaps.
bool IsDense(const Piece& piece);

// Copies between two pieces of the same shape.
void CopyPiece(DType dtype, const Piece& from, const Piece& to);

}  // namespace shardkeep
