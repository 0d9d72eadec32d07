#include "convert/model/megatron/flat_parts.h"

#include <utility>

#include "ckpt/memory/run_map.h"

namespace shardkeep::megatron {
namespace {

void AddReads(DType dtype, const FlatPart& part, const Piece& piece,
              std::vector<TensorRead>& reads) {
  const int64_t element_bytes = ByteCount(dtype, 1);
  const int64_t first = FlatIndex(part.box, piece.box.offset);
  const RunMap map(dtype, piece.box.shape, RowMajorStrides(part.box.shape), piece.strides);
  map.ForEachRun({0, map.size_bytes()}, [&](int64_t from, int64_t to, int64_t size) {
    Box run{part.start, Dims(part.start.size(), 1)};
    run.offset.back() += first + from / element_bytes;
    run.shape.back() = size / element_bytes;
    reads.push_back(
        {part.base, DensePiece(std::move(run), static_cast<std::byte*>(piece.data) + to)});
  });
}

}  // namespace

Derivation::Mapping FlatPartsMapping(DType dtype, std::vector<FlatPart> parts) {
  return [dtype, parts = std::move(parts)](const Piece& wanted, std::vector<TensorRead>& reads) {
    for (const FlatPart& part : parts) {
      if (!Overlap(part.box, wanted.box)) continue;
      if (const std::optional<Box> common = Intersect(part.box, wanted.box))
        AddReads(dtype, part, SubPiece(wanted, dtype, *common), reads);
    }
  };
}

}  // namespace shardkeep::megatron
