#include "convert/transform/partial.h"

#include <utility>

namespace shardkeep {
namespace {

class PartialSource final : public Source {
 public:
  PartialSource(Contents contents, SourcePtr base)
      : Source(std::move(contents)), base_(std::move(base)) {}

  std::vector<PiecePlace> PlacesOf(size_t tensor) const override { return base_->PlacesOf(tensor); }
  bool IsTransposed(size_t tensor) const override { return base_->IsTransposed(tensor); }

 private:
  void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const override {
    base_->Read(reads, options);
  }

  void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const override {
    base_->ReadObjectBytes(object, offset, out);
  }

  SourcePtr base_;
};

}  // namespace

SourcePtr WithPartiality(SourcePtr source, std::optional<Partiality> partiality) {
  if (!partiality) return source;
  Contents contents = source->contents();
  contents.partiality = std::move(partiality);
  return std::make_shared<PartialSource>(std::move(contents), std::move(source));
}

}  // namespace shardkeep
