#include "convert/containers/stored/array_reader.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "convert/containers/stored/elements.h"
#include "convert/containers/stored/record.h"

namespace shardkeep {
namespace {

// Returns the dimensions that have more than one element, from the largest stride to the smallest.
std::vector<size_t> StoredOrder(const StoredArray& array) {
  std::vector<size_t> order;
  for (size_t d = 0; d < array.shape.size(); ++d) {
    if (array.shape[d] > 1) order.push_back(d);
  }
  std::ranges::sort(order, std::greater(), [&](size_t d) { return array.strides[d]; });
  return order;
}

// Returns the number of stored elements from the first element of `array` through its last.
int64_t SpanOf(const StoredArray& array) {
  int64_t span = 1;
  for (size_t d = 0; d < array.shape.size(); ++d) span += (array.shape[d] - 1) * array.strides[d];
  return span;
}

// Returns `read` as one transfer. Returns nothing if no order of the dimensions makes the stored
// elements ascend, as when a stride of 0 repeats some.
std::optional<Transfer> AsTransfer(const ArrayRead& read) {
  const StoredArray& array = read.array;
  Dims shape;
  Dims from;
  Dims to;
  int64_t inner_span = SpanOf(array);
  for (const size_t d : StoredOrder(array)) {
    inner_span -= (array.shape[d] - 1) * array.strides[d];
    if (array.strides[d] < inner_span) return std::nullopt;
    shape.push_back(array.shape[d]);
    from.push_back(array.strides[d]);
    to.push_back(read.strides[d]);
  }
  return Transfer{array.record->stream(),
                  array.record.get(),
                  {},
                  array.record->offset + ByteCount(array.dtype, array.offset),
                  static_cast<std::byte*>(read.data),
                  RunMap(array.dtype, shape, from, to)};
}

// Reads an array that AsTransfer refuses, by halving it until the bytes that a half spans fit in a
// buffer.
void ReadRepeating(TransferReader& reader, const ArrayRead& read, const ReadOptions& options) {
  const StoredArray& array = read.array;
  const Piece target{WholeBox(array.shape), read.data, read.strides};
  const int64_t span_bytes = ByteCount(array.dtype, SpanOf(array));
  if (span_bytes <= 256 * kKiB) {
    std::vector<std::byte> span(span_bytes);
    const Transfer transfer = MakeTransfer({}, ByteCount(array.dtype, array.offset), span,
                                           array.record->stream(), *array.record);
    reader.Run({&transfer, 1}, {.bypass_cache = options.bypass_cache});
    CopyPiece(array.dtype, {target.box, span.data(), array.strides}, target);
    return;
  }
  const size_t d = StoredOrder(array).front();
  const int64_t middle =
      RoundUp(array.shape[d] / 2, array.strides[d] == 1 ? ElementsPerPack(array.dtype) : 1);
  for (const Range half : {Range{0, middle}, Range{middle, array.shape[d]}}) {
    Box box = target.box;
    box.offset[d] = half.begin;
    box.shape[d] = half.size();
    ReadRepeating(reader,
                  {Slice(array, box), SubPiece(target, array.dtype, box).data, read.strides},
                  options);
  }
}

void ApplyPendingChanges(const ArrayRead& read) {
  const StoredArray& array = read.array;
  if (!array.big_endian && !array.conjugate && !array.negate) return;
  const RunMap map(array.dtype, array.shape, read.strides, read.strides);
  map.ForEachRun({0, map.size_bytes()}, [&](int64_t at, int64_t, int64_t size) {
    const MutableByteSpan run(static_cast<std::byte*>(read.data) + at, size);
    if (array.big_endian) SwapBytes(array.dtype, run);
    if (array.negate) Negate(array.dtype, run);
    if (array.conjugate) Conjugate(array.dtype, run);
  });
}

}  // namespace

void ReadArrays(TransferReader& reader, std::span<const ArrayRead> reads,
                const ReadOptions& options) {
  std::vector<Transfer> transfers;
  transfers.reserve(reads.size());
  for (const ArrayRead& read : reads) {
    if (ElementCount(read.array.shape) == 0) continue;
    if (std::optional<Transfer> transfer = AsTransfer(read)) {
      transfers.push_back(std::move(*transfer));
    } else {
      ReadRepeating(reader, read, options);
    }
  }
  reader.Run(transfers, options);
  std::ranges::for_each(reads, ApplyPendingChanges);
}

}  // namespace shardkeep
