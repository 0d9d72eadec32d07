#include "convert/model/megatron/masters.h"

#include <string>
#include <utility>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/memory/cast.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/ops/element_comparison.h"
#include "ckpt/stream/tile_batches.h"

namespace shardkeep::megatron {
namespace {

Elements Rounded(Elements from, DType dtype, int64_t count, std::string& room) {
  if (from.dtype == dtype) return from;
  room.resize(ByteCount(dtype, count));
  CastElements(from.dtype, AsBytes(from.bytes).data(), dtype, AsMutableBytes(room).data(), count);
  return {dtype, room};
}

class ComparingSource final : public Source {
 public:
  ComparingSource(SourcePtr base, std::map<size_t, size_t> weights, MasterComparer compare)
      : Source(base->contents()),
        base_(std::move(base)),
        weights_(std::move(weights)),
        compare_(std::move(compare)) {}

  std::vector<PiecePlace> PlacesOf(size_t tensor) const override { return base_->PlacesOf(tensor); }
  bool IsTransposed(size_t tensor) const override { return base_->IsTransposed(tensor); }

 private:
  void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const override {
    base_->Read(reads, options);
    std::vector<const TensorRead*> masters;
    std::vector<TileJob> jobs;
    for (const TensorRead& read : reads) {
      if (!weights_.contains(read.tensor)) continue;
      masters.push_back(&read);
      // An element needs room for up to four values of 32 bits: the master weight, the weight, and
      // two roundings.
      jobs.push_back({read.piece.box, tensors()[read.tensor].dtype, 4 * 32});
    }
    ForEachTileBatch(jobs, options.buffer_bytes, options.threads, [&](std::span<const Tile> tiles) {
      for (const Tile& tile : tiles) Compare(*masters[tile.job], tile.box, options);
    });
  }

  void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const override {
    base_->ReadObjectBytes(object, offset, out);
  }

  void Compare(const TensorRead& read, const Box& box, const ReadOptions& options) const {
    const size_t weight = weights_.at(read.tensor);
    const DType master_dtype = tensors()[read.tensor].dtype;
    const DType weight_dtype = tensors()[weight].dtype;
    std::string masters(ByteCount(master_dtype, ElementCount(box.shape)), '\0');
    std::string weights(ByteCount(weight_dtype, ElementCount(box.shape)), '\0');
    CopyPiece(master_dtype, SubPiece(read.piece, master_dtype, box),
              DensePiece(box, masters.data()));
    const TensorRead weight_read{weight, DensePiece(box, weights.data())};
    base_->Read({&weight_read, 1}, {.buffer_bytes = options.buffer_bytes});
    compare_(*this, {read.tensor, weight, box, {master_dtype, masters}, {weight_dtype, weights}});
  }

  SourcePtr base_;
  std::map<size_t, size_t> weights_;
  MasterComparer compare_;
};

}  // namespace

bool RoundTo(Elements masters, DType trained, Elements weights) {
  const int64_t count = std::ssize(weights.bytes) / ByteCount(weights.dtype, 1);
  std::string first;
  std::string second;
  const Elements rounded =
      Rounded(Rounded(masters, trained, count, first), weights.dtype, count, second);
  // If the bytes differ, the elements are compared too, so that NaNs may differ in their bits.
  return rounded.bytes == weights.bytes ||
         CompareElements(weights.dtype, AsBytes(rounded.bytes).data(), weights.dtype,
                         AsBytes(weights.bytes).data(), count, Tolerance{})
                 .count == 0;
}

SourcePtr WithMastersCompared(SourcePtr source, std::map<size_t, size_t> weights,
                              MasterComparer compare) {
  return std::make_shared<ComparingSource>(std::move(source), std::move(weights),
                                           std::move(compare));
}

}  // namespace shardkeep::megatron
