#include "ckpt/digest/digest_term.h"

#include <algorithm>
#include <vector>

namespace shardkeep {

DigestTerm::DigestTerm(const TensorInfo& tensor, const Box& box)
    : box_to_tensor_(tensor.dtype, box.shape, RowMajorStrides(box.shape),
                     RowMajorStrides(tensor.shape)),
      start_(ByteCount(tensor.dtype, FlatIndex(WholeBox(tensor.shape), box.offset))),
      tensor_bytes_(tensor.size_bytes()) {}

DigestTerm::DigestTerm(int64_t size_bytes)
    : box_to_tensor_(DType::kU8, {size_bytes}, {1}, {1}), start_(0), tensor_bytes_(size_bytes) {}

void DigestTerm::Add(int64_t position, ByteSpan data, std::optional<uint64_t> remainder) {
  box_to_tensor_.ForEachRun(
      {position, position + std::ssize(data)}, [&](int64_t from, int64_t to, int64_t size) {
        const bool known = remainder && size == std::ssize(data);
        sum_.Add(known ? *remainder : CrcRemainder(data.subspan(from - position, size)),
                 start_ + to + size);
      });
}

uint64_t DigestTermOf(const TensorInfo& tensor, const Piece& piece) {
  const RunMap map(tensor.dtype, piece.box.shape, piece.strides, RowMajorStrides(piece.box.shape));
  const auto* data = static_cast<const std::byte*>(piece.data);
  DigestTerm term(tensor, piece.box);
  if (map.is_contiguous()) {
    term.Add(0, ByteSpan(data, map.size_bytes()));
    return term.value();
  }
  std::vector<std::byte> gathered(std::min(map.size_bytes(), 256 * kKiB));
  for (int64_t begin = 0; begin < map.size_bytes(); begin += std::ssize(gathered)) {
    const Range step{begin, std::min(map.size_bytes(), begin + std::ssize(gathered))};
    map.Copy(step, data + map.FromOffset(begin), gathered.data());
    term.Add(begin, ByteSpan(gathered).first(step.size()));
  }
  return term.value();
}

}  // namespace shardkeep
