#include "convert/transform/cast_each.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/memory/cast.h"
#include "ckpt/stream/cast_reader.h"
#include "convert/transform/strips.h"

namespace shardkeep {
namespace {

class CastSource final : public Source {
 public:
  CastSource(Contents contents, SourcePtr base, TensorCallback on_overflow)
      : Source(std::move(contents)), base_(std::move(base)), on_overflow_(std::move(on_overflow)) {}

  std::vector<PiecePlace> PlacesOf(size_t tensor) const override { return base_->PlacesOf(tensor); }
  bool IsTransposed(size_t tensor) const override { return base_->IsTransposed(tensor); }

 private:
  std::vector<TensorRead> InStrips(std::span<const TensorRead> reads, int64_t strip_bytes) const {
    std::vector<TensorRead> strips;
    for (const auto& [tensor, piece] : reads) {
      const DType stored = base_->tensors()[tensor].dtype;
      if (!IsCastable(stored) || !base_->IsTransposed(tensor)) {
        strips.push_back({tensor, piece});
        continue;
      }
      const int64_t strip_elements = strip_bytes / ByteCount(stored, 1);
      for (Piece& strip : ColumnStrips(piece, tensors()[tensor].dtype, strip_elements))
        strips.push_back({tensor, std::move(strip)});
    }
    return strips;
  }

  void DoRead(std::span<const TensorRead> wanted, const ReadOptions& options) const override {
    const auto is_cast = [&](const TensorRead& read) {
      return tensors()[read.tensor].dtype != base_->tensors()[read.tensor].dtype;
    };
    if (std::ranges::none_of(wanted, is_cast)) return base_->Read(wanted, options);
    const std::vector<TensorRead> reads = InStrips(wanted, 2 * options.buffer_bytes);
    std::vector<DType> dtypes;
    dtypes.reserve(reads.size());
    for (const TensorRead& read : reads) dtypes.push_back(tensors()[read.tensor].dtype);
    ReadCasting(*base_, reads, dtypes, options, buffers_, [&](size_t read) {
      if (on_overflow_) on_overflow_(tensors()[reads[read].tensor]);
    });
  }

  void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const override {
    base_->ReadObjectBytes(object, offset, out);
  }

  SourcePtr base_;
  TensorCallback on_overflow_;
  mutable BufferPool buffers_;
};

}  // namespace

void CheckCastTarget(DType dtype) {
  if (IsCastable(dtype)) return;
  Fail(ErrorKind::kInvalidArgument, "cannot cast to {}. Choose bf16, f16, f32 or f64.",
       DTypeName(dtype));
}

SourcePtr CastEach(SourcePtr source, const DTypeChoice& choose, TensorCallback on_overflow) {
  Contents contents = source->contents();
  for (TensorInfo& tensor : contents.tensors) {
    const TensorInfo& stored =
        source->tensors()[source->TensorIndex(tensor.alias_of.value_or(tensor.name))];
    if (!IsFloat(stored.dtype)) continue;
    const DType dtype = choose(stored).value_or(stored.dtype);
    if (dtype == stored.dtype) continue;
    CheckCastTarget(dtype);
    if (!IsCastable(stored.dtype)) {
      Fail(ErrorKind::kInvalidArgument,
           {{"To keep all dtypes", {Unset(Option::kDType)}},
            {"To leave such tensors out", {Set(Option::kExclude)}}},
           "{}: tensor {} is {}, and a cast would ignore the scales that such FP8 and narrower "
           "tensors are stored with. Such tensors must keep their dtype.",
           source->path(), Quoted(tensor.name), DTypeName(stored.dtype));
    }
    tensor.dtype = dtype;
    tensor.digest.reset();
  }
  return std::make_shared<CastSource>(std::move(contents), std::move(source),
                                      std::move(on_overflow));
}

}  // namespace shardkeep
