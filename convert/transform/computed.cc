#include "convert/transform/computed.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ckpt/base/progress.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/stream/tile_batches.h"
#include "convert/transform/strips.h"

namespace shardkeep {
namespace {

class ComputedSource final : public Source {
 public:
  ComputedSource(Contents contents, SourcePtr base, std::vector<Formula> formulas)
      : Source(std::move(contents)), base_(std::move(base)) {
    for (Formula& formula : formulas) {
      const size_t tensor = TensorIndex(formula.name);
      formulas_.emplace(tensor, std::move(formula));
    }
  }

  std::vector<PiecePlace> PlacesOf(size_t tensor) const override {
    return formulas_.contains(tensor) ? std::vector<PiecePlace>() : base_->PlacesOf(InBase(tensor));
  }

  bool IsTransposed(size_t tensor) const override {
    if (!formulas_.contains(tensor)) return base_->IsTransposed(InBase(tensor));
    return std::ranges::any_of(formulas_.at(tensor).inputs,
                               [&](size_t input) { return base_->IsTransposed(input); });
  }

 private:
  size_t InBase(size_t tensor) const { return base_->TensorIndex(tensors()[tensor].name); }

  void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const override {
    std::vector<TensorRead> passed;
    std::vector<TensorRead> computed;
    int64_t passed_bytes = 0;
    int64_t total_bytes = 0;
    for (const auto& [tensor, piece] : reads) {
      const DType dtype = tensors()[tensor].dtype;
      const int64_t bytes = ByteCount(dtype, ElementCount(piece.box.shape));
      total_bytes += bytes;
      if (!formulas_.contains(tensor)) {
        passed.push_back({InBase(tensor), piece});
        passed_bytes += bytes;
      } else if (IsTransposed(tensor)) {
        for (Piece& strip : ColumnStrips(piece, dtype, options.buffer_bytes / 4))
          computed.push_back({tensor, std::move(strip)});
      } else {
        computed.push_back({tensor, piece});
      }
    }
    if (computed.empty()) return base_->Read(passed, options);

    ReadOptions first = options;
    if (options.progress) {
      first.progress = [&](int64_t done, int64_t) {
        options.progress(std::min(done, passed_bytes), total_bytes);
      };
    }
    base_->Read(passed, first);
    ProgressMeter meter(options.progress, total_bytes);
    meter.Add(passed_bytes);
    std::vector<TileJob> jobs;
    jobs.reserve(computed.size());
    for (const auto& [tensor, piece] : computed)
      jobs.push_back({piece.box, tensors()[tensor].dtype, StagedBits(formulas_.at(tensor))});
    ForEachTileBatch(
        jobs, 4 * options.buffer_bytes, options.threads,
        [&](std::span<const Tile> tiles) { meter.Add(ComputeTiles(computed, tiles, options)); });
  }

  int StagedBits(const Formula& formula) const {
    int bits = BitsPerElement(formula.dtype);
    for (const size_t input : formula.inputs) bits += BitsPerElement(base_->tensors()[input].dtype);
    return bits;
  }

  // Computes `tiles`, whose inputs it reads in one call. Returns the size of the results in bytes.
  int64_t ComputeTiles(std::span<const TensorRead> reads, std::span<const Tile> tiles,
                       const ReadOptions& options) const {
    const auto formula_of = [&](const Tile& tile) -> const Formula& {
      return formulas_.at(reads[tile.job].tensor);
    };
    int64_t staged_bytes = 0;
    for (const Tile& tile : tiles)
      staged_bytes += ElementCount(tile.box.shape) * StagedBits(formula_of(tile)) / 8;
    const BufferPool::Lease staging = buffers_.Take(staged_bytes);

    std::byte* next = staging.data();
    std::vector<TensorRead> input_reads;
    std::vector<const std::byte*> inputs;
    for (const Tile& tile : tiles) {
      for (const size_t input : formula_of(tile).inputs) {
        input_reads.push_back({input, DensePiece(tile.box, next)});
        inputs.push_back(next);
        next += ByteCount(base_->tensors()[input].dtype, ElementCount(tile.box.shape));
      }
    }
    base_->Read(input_reads, {.buffer_bytes = options.buffer_bytes,
                              .bypass_cache = options.bypass_cache,
                              .is_spot_check = options.is_spot_check});

    int64_t bytes = 0;
    std::span<const std::byte* const> left = inputs;
    for (const Tile& tile : tiles) {
      const Formula& formula = formula_of(tile);
      const Piece target = SubPiece(reads[tile.job].piece, formula.dtype, tile.box);
      const bool is_direct = IsDense(target);
      formula.compute(tile.box, left.first(formula.inputs.size()),
                      is_direct ? static_cast<std::byte*>(target.data) : next);
      if (!is_direct) CopyPiece(formula.dtype, DensePiece(tile.box, next), target);
      left = left.subspan(formula.inputs.size());
      bytes += ByteCount(formula.dtype, ElementCount(tile.box.shape));
    }
    return bytes;
  }

  void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const override {
    base_->ReadObjectBytes(object, offset, out);
  }

  SourcePtr base_;
  // The formula of each computed tensor, by the tensor's index.
  std::map<size_t, Formula> formulas_;
  mutable BufferPool buffers_;
};

}  // namespace

SourcePtr WithComputed(SourcePtr base, std::vector<Formula> formulas,
                       const std::vector<size_t>& removed) {
  if (formulas.empty() && removed.empty()) return base;
  std::set<std::string> gone;
  for (const size_t tensor : removed) gone.insert(base->tensors().at(tensor).name);
  Contents contents = base->contents();
  std::erase_if(contents.tensors,
                [&](const TensorInfo& tensor) { return gone.contains(tensor.name); });
  for (TensorInfo& tensor : contents.tensors) {
    if (tensor.alias_of && gone.contains(*tensor.alias_of)) tensor.alias_of.reset();
  }
  for (const Formula& formula : formulas) {
    contents.tensors.push_back({formula.name, formula.dtype, formula.shape});
    CheckTensor(contents.tensors.back());
  }
  return std::make_shared<ComputedSource>(std::move(contents), std::move(base),
                                          std::move(formulas));
}

}  // namespace shardkeep
