// The product as Goto and van de Geijn cut it. All threads pack a slab of `a` into strips. Each
// then packs blocks of `b` that fit its second-level cache, and runs the strips past them. Packing
// also transposes and widens, and an element's sum has one order however the rest is cut.
#include <algorithm>

#include "train/cpu/cpu_ops.h"
#include "train/cpu/denormals.h"
#include "train/cpu/onednn.h"

namespace shardkeep::train {
namespace {

constexpr int64_t kBlockDepth = 768;
constexpr int64_t kBlockColumns = 64;
constexpr int64_t kSlabRows = 1536;
constexpr int64_t kSlabDepth = 2 * kBlockDepth;
// Bounds the FP32 sums of a BF16 output.
constexpr int64_t kSlabColumns = 3072;
// One task packs this many rows.
constexpr int64_t kPackRows = 16 * kStripRows;
// A product's multiplications for each element that another operation handles in the same time.
constexpr int64_t kProductsPerCost = 16;

// The size of the fewest equal runs that cover `count`, if each is whole units and at most `most`.
int64_t EvenRun(int64_t count, int64_t most, int64_t unit) {
  return RoundUp(CeilDiv(count, CeilDiv(count, most)), unit);
}

Range NthRunOf(Range range, int64_t index, int64_t size) {
  const Range run = NthRun(index, size, range.size());
  return {range.begin + run.begin, range.begin + run.end};
}

// Some rows, columns and depth of a product.
struct Slab {
  const Kernels& kernels;
  const Product& product;
  const Matrix& out;
  const float* bias;
  int64_t full_depth;
  float* strips;
  float* sums;  // For a BF16 output that is deeper than a block: [rows, columns].
  Range rows;
  Range columns;
  Range depth;

  int64_t depth_blocks() const { return CeilDiv(depth.size(), kBlockDepth); }

  // The strips of a block of depth lie together.
  float* Strips(Range block, int64_t row) const {
    return strips + (block.begin - depth.begin) * RoundUp(rows.size(), kStripRows) +
           (row - rows.begin) * block.size();
  }

  void PackA(Range some_rows, Range block) const {
    float* to = Strips(block, some_rows.begin);
    if (product.transpose_a) {
      kernels.pack(BlockOf(product.a, block, some_rows), kStripRows, to);
    } else {
      ReadAll(kernels, BlockOf(product.a, some_rows, block), to, block.size());
    }
  }

  void PackB(Range block, Range some_columns, float* to) const {
    const int64_t width = kernels.panel_columns;
    if (!product.transpose_b) {
      kernels.pack(BlockOf(product.b, block, some_columns), width, to);
      return;
    }
    for (int64_t i = 0; i < CeilDiv(some_columns.size(), width); ++i) {
      const Range panel = NthRunOf(some_columns, i, width);
      float* at = to + i * width * block.size();
      if (panel.size() < width) std::fill_n(at, width * block.size(), 0.0F);
      kernels.transpose(BlockOf(product.b, panel, block), at, width);
    }
  }

  void MultiplyStrip(Range strip, Range some_columns, Range block, const float* panels,
                     float* strip_sums) const {
    const Matrix target = BlockOf(out, strip, some_columns);
    const bool narrow = out.dtype == DType::kBF16;
    BlockProduct p = {.rows = strip.size(),
                      .columns = some_columns.size(),
                      .depth = block.size(),
                      .a = Strips(block, strip.begin),
                      .a_row_stride = product.transpose_a ? 1 : block.size(),
                      .a_depth_stride = product.transpose_a ? kStripRows : 1,
                      .b = panels,
                      .b_depth_stride = kernels.panel_columns,
                      .b_panel_stride = kernels.panel_columns * block.size(),
                      .out = narrow ? strip_sums : RowOf<float>(target),
                      .out_stride = narrow ? some_columns.size() : out.stride};
    if (sums != nullptr) {
      p.out = sums + (some_columns.begin - columns.begin) * rows.size() +
              (strip.begin - rows.begin) * some_columns.size();
    }
    if (block.begin > 0 || product.accumulate) {
      p.start = p.out;
      p.start_stride = p.out_stride;
      if (narrow && block.begin == 0) ReadAll(kernels, target, p.out, p.out_stride);
    } else if (bias != nullptr) {
      p.start = bias + some_columns.begin;
    }
    if (strip.end < rows.end) {
      p.upcoming = Strips(block, strip.end);
      p.upcoming_step_bytes =
          CeilDiv(kStripRows * sizeof(float), CeilDiv(p.columns, kernels.panel_columns));
    }
    kernels.multiply(p);
    if (narrow && block.end == full_depth) WriteAll(kernels, p.out, p.out_stride, target);
  }

  void Multiply(Range some_rows, Range some_columns, Scratch& scratch) const {
    const FlushDenormals flush;
    float* panels = scratch.Take(std::min(depth.size(), kBlockDepth) *
                                 RoundUp(some_columns.size(), kernels.panel_columns));
    float* strip_sums = scratch.Take(kStripRows * some_columns.size());
    for (int64_t i = 0; i < depth_blocks(); ++i) {
      const Range block = NthRunOf(depth, i, kBlockDepth);
      PackB(block, some_columns, panels);
      for (int64_t strip = 0; strip < CeilDiv(some_rows.size(), kStripRows); ++strip) {
        MultiplyStrip(NthRunOf(some_rows, strip, kStripRows), some_columns, block, panels,
                      strip_sums);
      }
    }
  }

  void Run(Team& team) const {
    const int64_t packs = CeilDiv(rows.size(), kPackRows);
    team.ForEach(packs * depth_blocks(), kPackRows * std::min(depth.size(), kBlockDepth),
                 [&](int64_t i, Scratch&) {
                   PackA(NthRunOf(rows, i % packs, kPackRows),
                         NthRunOf(depth, i / packs, kBlockDepth));
                 });

    // Threads that share columns each pack them, so rows are cut only to give all equal work.
    const int64_t task_columns = EvenRun(columns.size(), kBlockColumns, kernels.panel_columns);
    const int64_t across = CeilDiv(columns.size(), task_columns);
    const int64_t threads = team.threads();
    int64_t down = 1;
    while (RoundUp(across * down, threads) * 15 > across * down * 16 &&
           (down + 1) * kPackRows <= 2 * rows.size()) {
      ++down;
    }
    const int64_t task_rows = RoundUp(CeilDiv(rows.size(), down), kStripRows);
    team.ForEach(across * CeilDiv(rows.size(), task_rows),
                 task_rows * task_columns * depth.size() / kProductsPerCost,
                 [&](int64_t i, Scratch& scratch) {
                   Multiply(NthRunOf(rows, i / across, task_rows),
                            NthRunOf(columns, i % across, task_columns), scratch);
                 });
  }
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
  if (onednn_ != nullptr && onednn_->Multiply(product, bias, out, kernels_, team_)) return;

  const bool needs_sums = out.dtype == DType::kBF16 && depth > kBlockDepth;
  const int64_t slab_rows = EvenRun(out.rows, kSlabRows, kStripRows);
  const int64_t slab_columns =
      needs_sums ? std::min(out.columns, std::max(kSlabColumns, team_.threads() * kBlockColumns))
                 : out.columns;
  float* strips = shared.Take(slab_rows * std::min(depth, kSlabDepth));
  float* sums = needs_sums ? shared.Take(slab_rows * slab_columns) : nullptr;
  for (int64_t i = 0; i < CeilDiv(out.rows, slab_rows); ++i) {
    for (int64_t j = 0; j < CeilDiv(out.columns, slab_columns); ++j) {
      for (int64_t k = 0; k < CeilDiv(depth, kSlabDepth); ++k) {
        Slab{kernels_,
             product,
             out,
             bias,
             depth,
             strips,
             sums,
             NthRun(i, slab_rows, out.rows),
             NthRun(j, slab_columns, out.columns),
             NthRun(k, kSlabDepth, depth)}
            .Run(team_);
      }
    }
  }
}

}  // namespace shardkeep::train
