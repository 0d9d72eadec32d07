#include <algorithm>
#include <cstring>

#include "train/cpu/cpu_ops.h"
#include "train/cpu/denormals.h"

namespace shardkeep::train {
namespace {

// Rows are processed in pieces of this many columns, so that the buffers of a few pieces fit the
// first-level cache.
constexpr int64_t kPieceColumns = 2048;
constexpr int64_t kPieceBytes = 256 * kKiB;

// Covers a matrix shaped like `x` with pieces of at most `size` columns of one row, and calls
// body(piece, scratch) for each on the threads of `pool`.
template <typename Body>
void ForPieces(ThreadPool& pool, const Matrix& x, int64_t size, const Body& body) {
  const int64_t per_row = CeilDiv(x.columns, size);
  pool.ForEach(x.rows * per_row, std::min(size, x.columns), [&](int64_t i, Scratch& scratch) {
    body(RowPiece{i / per_row, NthRun(i % per_row, size, x.columns)}, scratch);
  });
}

Matrix AsOneRow(const Matrix& x) { return Matrix::Dense(x.data, x.dtype, 1, x.size()); }

Matrix AsBytes(const Matrix& x) {
  return {x.data, DType::kU8, x.rows, ByteCount(x.dtype, x.columns), ByteCount(x.dtype, x.stride)};
}

// Returns the piece of a gated activation's input that holds the `up` factors for the piece `gate`.
RowPiece UpOf(RowPiece gate, int64_t width) {
  return {gate.row, {gate.columns.begin + width, gate.columns.end + width}};
}

}  // namespace

void CpuOps::Zero(const Matrix& x) {
  const Matrix bytes = AsBytes(x.is_dense() ? AsOneRow(x) : x);
  ForPieces(pool_, bytes, kPieceBytes, [&](RowPiece piece, Scratch&) {
    std::memset(RowOf<char>(bytes, piece.row) + piece.columns.begin, 0, piece.columns.size());
  });
}

void CpuOps::Copy(const Matrix& from, const Matrix& to) {
  const bool dense = from.is_dense() && to.is_dense();
  const Matrix in = dense ? AsOneRow(from) : from;
  const Matrix out = dense ? AsOneRow(to) : to;
  if (in.dtype == out.dtype) {
    const Matrix in_bytes = AsBytes(in);
    const Matrix out_bytes = AsBytes(out);
    ForPieces(pool_, out_bytes, kPieceBytes, [&](RowPiece piece, Scratch&) {
      std::memcpy(RowOf<char>(out_bytes, piece.row) + piece.columns.begin,
                  RowOf<char>(in_bytes, piece.row) + piece.columns.begin, piece.columns.size());
    });
    return;
  }
  ForPieces(pool_, out, kPieceColumns, [&](RowPiece piece, Scratch&) {
    const auto [row, columns] = piece;
    if (in.dtype == DType::kF32) {
      WriteBack(kernels_, RowOf<float>(in, row) + columns.begin, out, piece);
    } else {
      kernels_.widen(RowOf<uint16_t>(in, row) + columns.begin, columns.size(),
                     RowOf<float>(out, row) + columns.begin);
    }
  });
}

void CpuOps::Activate(Activation activation, const Matrix& x, const Matrix& y) {
  ForPieces(pool_, y, kPieceColumns, [&](RowPiece piece, Scratch& scratch) {
    const FlushDenormals flush;
    const float* up =
        activation.gated ? Read(kernels_, x, UpOf(piece, y.columns), scratch) : nullptr;
    const float* in = Read(kernels_, x, piece, scratch);
    float* out = Overwrite(y, piece, scratch);
    kernels_.activate(activation.function, in, up, piece.columns.size(), out);
    WriteBack(kernels_, out, y, piece);
  });
}

void CpuOps::ActivateBackward(Activation activation, const Matrix& x, const Matrix& dy,
                              const Matrix& dx) {
  ForPieces(pool_, dy, kPieceColumns, [&](RowPiece piece, Scratch& scratch) {
    const FlushDenormals flush;
    const RowPiece up_piece = UpOf(piece, dy.columns);
    const float* up = activation.gated ? Read(kernels_, x, up_piece, scratch) : nullptr;
    float* up_grad = activation.gated ? Overwrite(dx, up_piece, scratch) : nullptr;
    const float* in = Read(kernels_, x, piece, scratch);
    const float* out_grad = Read(kernels_, dy, piece, scratch);
    float* in_grad = Overwrite(dx, piece, scratch);
    kernels_.activate_backward(activation.function, in, up, out_grad, piece.columns.size(), in_grad,
                               up_grad);
    WriteBack(kernels_, in_grad, dx, piece);
    if (activation.gated) WriteBack(kernels_, up_grad, dx, up_piece);
  });
}

void CpuOps::DropAndAdd(const Matrix& x, const Matrix& bias, const Dropout& dropout,
                        const Matrix& residual, const Matrix& y) {
  const float* biases = Read(kernels_, bias, Shared());
  const int64_t count = y.columns;
  ForPieces(pool_, y, std::max<int64_t>(count, 1), [&](RowPiece piece, Scratch& scratch) {
    const float* values = Read(kernels_, x, piece, scratch);
    float* out = Overwrite(y, piece, scratch);
    if (biases != nullptr) {
      kernels_.add(values, biases, count, out);
      values = out;
    }
    if (dropout.rate > 0) {
      const MaskRow mask = {.key = dropout.key,
                            .site = dropout.site,
                            .sample = RowOf<uint32_t>(dropout.samples)[piece.row],
                            .position = RowOf<uint32_t>(dropout.positions)[piece.row]};
      // The kernel must start at a whole Philox block of 8 columns, so `lead` zeros go in front.
      const int64_t lead = dropout.first_column % 8;
      float* dropped = out;
      if (lead > 0) {
        dropped = scratch.TakeZeros(lead + count);
        std::copy_n(values, count, dropped + lead);
        values = dropped;
      }
      kernels_.drop(mask, dropout.first_column - lead, Keep::AtRate(dropout.rate), values,
                    lead + count, dropped);
      values = dropped + lead;
    }
    if (residual) {
      kernels_.add(Read(kernels_, residual, piece, scratch), values, count, out);
      values = out;
    }
    WriteBack(kernels_, values, y, piece);
  });
}

void CpuOps::Scale(const Matrix& x, float factor, const Matrix& row_factors) {
  ForPieces(pool_, x, kPieceColumns, [&](RowPiece piece, Scratch& scratch) {
    float* values = Read(kernels_, x, piece, scratch);
    kernels_.scale(values, row_factors ? factor * RowOf<float>(row_factors)[piece.row] : factor,
                   piece.columns.size(), values);
    WriteBack(kernels_, values, x, piece);
  });
}

void CpuOps::Rotate(const Matrix& x, const Matrix& positions, const Matrix& table, bool back) {
  const int64_t half = table.columns / 2;
  ForPieces(pool_, x, std::max<int64_t>(x.columns, 1), [&](RowPiece piece, Scratch& scratch) {
    const float* cosines = RowOf<float>(table, RowOf<int32_t>(positions)[piece.row]);
    float* values = Read(kernels_, x, piece, scratch);
    for (int64_t head = 0; head < x.columns; head += table.columns) {
      kernels_.rotate(cosines, cosines + half, back ? -1 : 1, half, values + head);
    }
    WriteBack(kernels_, values, x, piece);
  });
}

}  // namespace shardkeep::train
