// The CPU's own matrix product, blocked as Goto and van de Geijn describe. A thread packs its
// tile's part of `a` into strips, and multiplies them by one packed block of `b` after another,
// each of which fits its second-level cache. Packing also transposes, and widens BF16 to FP32. An
// element's terms are summed in the same order however the output is tiled.
#include <algorithm>

#include "train/cpu/cpu_ops.h"
#include "train/cpu/denormals.h"
#include "train/cpu/onednn.h"
#include "train/cpu/tiling.h"

namespace shardkeep::train {
namespace {

constexpr int64_t kBlockDepth = 768;
constexpr int64_t kBlockColumns = 64;
// These limits on a tile bound the memory of a thread's strips, and of its FP32 sums for a BF16
// output.
constexpr int64_t kMostRows = 1056;
constexpr int64_t kMostColumns = 3072;

// Computes the product for one tile of the output, on one thread.
class TileProduct {
 public:
  TileProduct(const Kernels& kernels, const Product& whole, const float* bias, const Matrix& out,
              Range rows, Range columns, int64_t depth)
      : kernels_(kernels),
        whole_(whole),
        bias_(bias != nullptr ? bias + columns.begin : nullptr),
        out_(BlockOf(out, rows, columns)),
        a_(whole.transpose_a ? BlockOf(whole.a, {0, depth}, rows)
                             : BlockOf(whole.a, rows, {0, depth})),
        b_(whole.transpose_b ? BlockOf(whole.b, columns, {0, depth})
                             : BlockOf(whole.b, {0, depth}, columns)),
        depth_(depth) {}

  void Run(Scratch& scratch) {
    const int64_t block_depth = std::min(depth_, kBlockDepth);
    strips_ = scratch.Take(RoundUp(out_.rows, kStripRows) * block_depth);
    panels_ = scratch.Take(kBlockColumns * block_depth);
    if (out_.dtype == DType::kBF16) {
      sums_ = scratch.Take(depth_ > kBlockDepth ? out_.size() : kStripRows * kBlockColumns);
    }
    for (int64_t k = 0; k < CeilDiv(depth_, kBlockDepth); ++k) {
      const Range depth = NthRun(k, kBlockDepth, depth_);
      PackA(depth);
      for (int64_t j = 0; j < CeilDiv(out_.columns, kBlockColumns); ++j) {
        const Range columns = NthRun(j, kBlockColumns, out_.columns);
        PackB(columns, depth);
        for (int64_t i = 0; i < CeilDiv(out_.rows, kStripRows); ++i) {
          MultiplyStrip(NthRun(i, kStripRows, out_.rows), columns, depth);
        }
      }
    }
  }

 private:
  void PackA(Range depth) const {
    if (whole_.transpose_a) {
      kernels_.pack(BlockOf(a_, depth, {0, out_.rows}), kStripRows, strips_);
    } else {
      ReadAll(kernels_, BlockOf(a_, {0, out_.rows}, depth), strips_, depth.size());
    }
  }

  void PackB(Range columns, Range depth) const {
    const int64_t width = kernels_.panel_columns;
    if (!whole_.transpose_b) {
      kernels_.pack(BlockOf(b_, depth, columns), width, panels_);
      return;
    }
    for (int64_t first = columns.begin; first < columns.end; first += width) {
      const Range panel = Intersect({first, first + width}, columns);
      float* to = panels_ + (first - columns.begin) * depth.size();
      if (panel.size() < width) std::fill_n(to, width * depth.size(), 0.0F);
      kernels_.transpose(BlockOf(b_, panel, depth), to, width);
    }
  }

  void MultiplyStrip(Range rows, Range columns, Range depth) const {
    const Matrix target = BlockOf(out_, rows, columns);
    const bool narrow = out_.dtype == DType::kBF16;
    BlockProduct block = {.rows = rows.size(),
                          .columns = columns.size(),
                          .depth = depth.size(),
                          .a = strips_ + rows.begin * depth.size(),
                          .a_row_stride = whole_.transpose_a ? 1 : depth.size(),
                          .a_depth_stride = whole_.transpose_a ? kStripRows : 1,
                          .b = panels_,
                          .b_depth_stride = kernels_.panel_columns,
                          .b_panel_stride = kernels_.panel_columns * depth.size(),
                          .out = narrow ? sums_ : RowOf<float>(target),
                          .out_stride = narrow ? columns.size() : out_.stride};
    if (narrow && depth_ > kBlockDepth) {
      block.out += columns.begin * out_.rows + rows.begin * columns.size();
    }
    if (depth.begin > 0 || whole_.accumulate) {
      block.start = block.out;
      block.start_stride = block.out_stride;
      if (narrow && depth.begin == 0) ReadAll(kernels_, target, block.out, block.out_stride);
    } else if (bias_ != nullptr) {
      block.start = bias_ + columns.begin;
    }
    if (rows.end < out_.rows) {
      block.upcoming = strips_ + rows.end * depth.size();
      block.upcoming_step_bytes =
          CeilDiv(kStripRows * sizeof(float), CeilDiv(columns.size(), kernels_.panel_columns));
    }
    kernels_.multiply(block);
    if (narrow && depth.end == depth_) WriteAll(kernels_, block.out, block.out_stride, target);
  }

  const Kernels& kernels_;
  const Product& whole_;
  const float* const bias_;
  const Matrix out_;
  const Matrix a_;
  const Matrix b_;
  const int64_t depth_;
  float* strips_ = nullptr;
  float* panels_ = nullptr;
  // The FP32 sums of a BF16 output: one strip's, or the whole tile's if the depth takes several
  // blocks.
  float* sums_ = nullptr;
};

}  // namespace

void CpuOps::MatMul(const Product& product, const Matrix& out) {
  if (out.size() == 0) return;
  const int64_t depth = product.transpose_a ? product.a.rows : product.a.columns;
  Scratch& shared = Shared();
  const float* bias = Read(kernels_, product.bias, shared);
  if (depth == 0) {
    if (product.accumulate) return;
    WriteAll(kernels_, bias != nullptr ? bias : shared.TakeZeros(out.columns), 0, out);
    return;
  }
  if (onednn_ != nullptr && onednn_->Multiply(product, bias, out, kernels_, pool_)) return;

  const Tiling tiles({out.rows, kStripRows, kMostRows},
                     {out.columns, kernels_.panel_columns, kMostColumns}, depth, pool_.threads());
  pool_.ForEach(tiles.size(), tiles.cost(), [&](int64_t i, Scratch& scratch) {
    const FlushDenormals flush;
    TileProduct(kernels_, product, bias, out, tiles.Rows(i), tiles.Columns(i), depth).Run(scratch);
  });
}

}  // namespace shardkeep::train
