#include "ckpt/memory/run_map.h"

#include <cstring>

namespace shardkeep {
namespace {

// A rectangle of runs: `rows` times `columns` of them.
struct Panel {
  int64_t rows, from_row_stride, to_row_stride;
  int64_t columns, from_stride, to_stride;
};

// Copies a panel whose runs are single elements, as in a transposition. Square tiles keep both
// sides' cache lines in use.
template <size_t kSize>
void CopyElements(const Panel& p, const std::byte* from, std::byte* to) {
  constexpr int64_t kTile = 16;
  for (int64_t row0 = 0; row0 < p.rows; row0 += kTile) {
    const int64_t row_end = std::min(p.rows, row0 + kTile);
    for (int64_t column0 = 0; column0 < p.columns; column0 += kTile) {
      const int64_t column_end = std::min(p.columns, column0 + kTile);
      for (int64_t row = row0; row < row_end; ++row) {
        for (int64_t column = column0; column < column_end; ++column) {
          std::memcpy(to + (row * p.to_row_stride + column * p.to_stride),
                      from + (row * p.from_row_stride + column * p.from_stride), kSize);
        }
      }
    }
  }
}

void CopyPanel(const Panel& p, int64_t run_bytes, const std::byte* from, std::byte* to) {
  switch (run_bytes) {
    case 1:
      CopyElements<1>(p, from, to);
      break;
    case 2:
      CopyElements<2>(p, from, to);
      break;
    case 4:
      CopyElements<4>(p, from, to);
      break;
    case 8:
      CopyElements<8>(p, from, to);
      break;
    default:
      for (int64_t row = 0; row < p.rows; ++row) {
        for (int64_t column = 0; column < p.columns; ++column) {
          std::memcpy(to + (row * p.to_row_stride + column * p.to_stride),
                      from + (row * p.from_row_stride + column * p.from_stride), run_bytes);
        }
      }
  }
}

}  // namespace

RunMap::RunMap(DType dtype, const Dims& shape, const Dims& from_strides, const Dims& to_strides)
    : size_bytes_(ByteCount(dtype, ElementCount(shape))) {
  if (size_bytes_ == 0) return;
  int64_t run = 1;
  for (size_t d = shape.size(); d-- > 0;) {
    if (shape[d] == 1) continue;
    const Loop next{shape[d], from_strides[d], to_strides[d]};
    if (loops_.empty() && next.from_stride == run && next.to_stride == run) {
      run *= next.count;
    } else if (!loops_.empty() &&
               next.from_stride == loops_.back().from_stride * loops_.back().count &&
               next.to_stride == loops_.back().to_stride * loops_.back().count) {
      loops_.back().count *= next.count;
    } else {
      loops_.push_back(next);
    }
  }
  run_bytes_ = ByteCount(dtype, run);
  for (Loop& loop : loops_) {
    loop.from_stride = ByteCount(dtype, loop.from_stride);
    loop.to_stride = ByteCount(dtype, loop.to_stride);
  }
}

RunMap::Cursor RunMap::Seek(int64_t position) const {
  Cursor at{{}, 0, 0, position % run_bytes_};
  int64_t run = position / run_bytes_;
  for (size_t i = 0; i < loops_.size(); ++i) {
    at.index[i] = run % loops_[i].count;
    at.from += at.index[i] * loops_[i].from_stride;
    at.to += at.index[i] * loops_[i].to_stride;
    run /= loops_[i].count;
  }
  return at;
}

int64_t RunMap::FromOffset(int64_t position) const {
  if (is_contiguous()) return position;
  const Cursor at = Seek(position);
  return at.from + at.skip;
}

int64_t RunMap::ToOffset(int64_t position) const {
  if (is_contiguous()) return position;
  const Cursor at = Seek(position);
  return at.to + at.skip;
}

int64_t RunMap::PositionAt(int64_t from_offset) const {
  if (from_offset <= 0) return 0;
  int64_t position = 0;
  int64_t bytes = size_bytes_;  // The bytes in one iteration of the enclosing loop.
  for (size_t i = loops_.size(); i-- > 0;) {
    const int64_t index = from_offset / loops_[i].from_stride;
    if (index >= loops_[i].count) return position + bytes;
    bytes /= loops_[i].count;
    position += index * bytes;
    from_offset -= index * loops_[i].from_stride;
  }
  return position + std::min(from_offset, run_bytes_);
}

int64_t RunMap::LargestGap() const {
  int64_t gap = 0;
  int64_t span = run_bytes_;
  for (const Loop& loop : loops_) {
    gap = std::max(gap, loop.from_stride - span);
    span += (loop.count - 1) * loop.from_stride;
  }
  return gap;
}

void RunMap::Copy(Range positions, const std::byte* from, std::byte* to) const {
  if (positions.empty()) return;
  if (is_contiguous()) {
    std::memcpy(to, from, positions.size());
    return;
  }
  Cursor at = Seek(positions.begin);
  at.from = at.to = -at.skip;
  for (int64_t left = positions.size(); left > 0;) {
    if (at.skip > 0 || left < run_bytes_) {
      const int64_t size = std::min(left, run_bytes_ - at.skip);
      std::memcpy(to + (at.to + at.skip), from + (at.from + at.skip), size);
      left -= size;
      Advance(at, 0, 1);
      continue;
    }
    const Loop& inner = loops_[0];
    const int64_t runs = left / run_bytes_;
    Panel panel{
        1, 0, 0, std::min(runs, inner.count - at.index[0]), inner.from_stride, inner.to_stride};
    const bool whole_rows = loops_.size() > 1 && panel.columns == inner.count;
    if (whole_rows) {
      panel.rows = std::min(runs / inner.count, loops_[1].count - at.index[1]);
      panel.from_row_stride = loops_[1].from_stride;
      panel.to_row_stride = loops_[1].to_stride;
    }
    CopyPanel(panel, run_bytes_, from + at.from, to + at.to);
    left -= panel.rows * panel.columns * run_bytes_;
    Advance(at, whole_rows ? 1 : 0, whole_rows ? panel.rows : panel.columns);
  }
}

bool IsDense(const Piece& piece) {
  int64_t stride = 1;
  for (size_t d = piece.strides.size(); d-- > 0; stride *= piece.box.shape[d]) {
    if (piece.box.shape[d] > 1 && piece.strides[d] != stride) return false;
  }
  return true;
}

void CopyPiece(DType dtype, const Piece& from, const Piece& to) {
  const RunMap map(dtype, from.box.shape, from.strides, to.strides);
  map.Copy({0, map.size_bytes()}, static_cast<const std::byte*>(from.data),
           static_cast<std::byte*>(to.data));
}

}  // namespace shardkeep
