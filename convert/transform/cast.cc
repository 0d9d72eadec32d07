#include "convert/transform/cast.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/memory/cast.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/stream/tile_batches.h"

namespace shardkeep {
namespace {

// From contiguous elements into strided memory. Returns whether a finite value became infinite.
bool CastInto(DType from_dtype, const std::byte* from, DType to_dtype, const Piece& to) {
  const RunMap map(to_dtype, to.box.shape, RowMajorStrides(to.box.shape), to.strides);
  auto* target = static_cast<std::byte*>(to.data);
  const int64_t count = ElementCount(to.box.shape);
  if (map.is_contiguous()) return CastElements(from_dtype, from, to_dtype, target, count);
  bool overflowed = false;
  constexpr int64_t kStep = 32 * kKiB;
  std::vector<std::byte> step(ByteCount(to_dtype, std::min(count, kStep)));
  for (int64_t begin = 0; begin < count; begin += kStep) {
    const int64_t end = std::min(count, begin + kStep);
    overflowed |= CastElements(from_dtype, from + ByteCount(from_dtype, begin), to_dtype,
                               step.data(), end - begin);
    const Range positions{ByteCount(to_dtype, begin), ByteCount(to_dtype, end)};
    map.Copy(positions, step.data(), target + map.ToOffset(positions.begin));
  }
  return overflowed;
}

class CastSource final : public Source {
 public:
  CastSource(Contents contents, SourcePtr base, TensorCallback on_overflow)
      : Source(std::move(contents)), base_(std::move(base)), on_overflow_(std::move(on_overflow)) {}

  std::vector<PiecePlace> PlacesOf(size_t tensor) const override { return base_->PlacesOf(tensor); }

 private:
  void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const override {
    std::vector<TileJob> jobs;
    int64_t total_bytes = 0;
    for (const auto& [tensor, piece] : reads) {
      const DType stored = base_->tensors()[tensor].dtype;
      jobs.push_back({piece.box, stored, BitsPerElement(stored)});
      total_bytes += ByteCount(stored, ElementCount(piece.box.shape));
    }
    ProgressMeter meter(options.progress, total_bytes);
    const ReadOptions each{.buffer_bytes = options.buffer_bytes,
                           .bypass_cache = options.bypass_cache};
    // A buffer's worth of results is one batch even from F64, so its pieces still share their
    // reads.
    ForEachTileBatch(
        jobs, 4 * options.buffer_bytes, options.threads,
        [&](std::span<const Tile> tiles) { meter.Add(ReadTiles(reads, tiles, each)); });
  }

  int64_t ReadTiles(std::span<const TensorRead> reads, std::span<const Tile> tiles,
                    const ReadOptions& options) const {
    const auto stored_bytes = [&](const Tile& tile) {
      return ByteCount(base_->tensors()[reads[tile.job].tensor].dtype,
                       ElementCount(tile.box.shape));
    };
    int64_t bytes = 0;
    for (const Tile& tile : tiles) bytes += stored_bytes(tile);
    const BufferPool::Lease staging = buffers_.Take(bytes);

    std::vector<Piece> targets;
    std::vector<TensorRead> base_reads;
    std::byte* next = staging.data();
    for (const Tile& tile : tiles) {
      const auto& [tensor, piece] = reads[tile.job];
      targets.push_back(SubPiece(piece, tensors()[tensor].dtype, tile.box));
      base_reads.push_back({tensor, IsCast(tensor) ? DensePiece(tile.box, next) : targets.back()});
      next += stored_bytes(tile);
    }
    base_->Read(base_reads, options);
    for (size_t i = 0; i < tiles.size(); ++i) {
      const auto& [tensor, staged] = base_reads[i];
      if (!IsCast(tensor)) continue;
      if (CastInto(base_->tensors()[tensor].dtype, static_cast<const std::byte*>(staged.data),
                   tensors()[tensor].dtype, targets[i])) {
        const std::lock_guard lock(mutex_);
        if (overflowed_.insert(tensor).second && on_overflow_) on_overflow_(tensors()[tensor]);
      }
    }
    return bytes;
  }

  bool IsCast(size_t tensor) const {
    return tensors()[tensor].dtype != base_->tensors()[tensor].dtype;
  }

  void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const override {
    base_->ReadObjectBytes(object, offset, out);
  }

  SourcePtr base_;
  TensorCallback on_overflow_;
  mutable BufferPool buffers_;
  mutable std::mutex mutex_;
  mutable std::set<size_t> overflowed_;
};

}  // namespace

SourcePtr Cast(SourcePtr source, DType dtype, const std::function<bool(const TensorInfo&)>& applies,
               TensorCallback on_overflow) {
  if (!IsCastable(dtype)) {
    Fail(ErrorKind::kInvalidArgument, "cannot cast to {}. Choose bf16, f16, f32 or f64.",
         DTypeName(dtype));
  }
  Contents contents = source->contents();
  for (TensorInfo& tensor : contents.tensors) {
    const TensorInfo& stored =
        source->tensors()[source->TensorIndex(tensor.alias_of.value_or(tensor.name))];
    if (!IsFloat(stored.dtype) || stored.dtype == dtype || (applies && !applies(stored))) continue;
    if (!IsCastable(stored.dtype)) {
      Fail(ErrorKind::kInvalidArgument,
           "{}: tensor {} is {}, and a cast would ignore the scales that such FP8 and narrower "
           "tensors are stored with. Convert without --dtype, or --exclude them.",
           source->path(), Quoted(tensor.name), DTypeName(stored.dtype));
    }
    tensor.dtype = dtype;
    tensor.digest.reset();
  }
  return std::make_shared<CastSource>(std::move(contents), std::move(source),
                                      std::move(on_overflow));
}

}  // namespace shardkeep
