#include "ckpt/sharing/parcels.h"

#include <cstring>
#include <utility>

namespace shardkeep {
namespace {

constexpr int64_t kWordBytes = sizeof(int64_t);

// The header is the tensor, the share, and the box's offset and shape, in a word for each number.
int64_t HeaderBytes(const Parcel& parcel) {
  return kWordBytes * (2 + 2 * std::ssize(parcel.box.shape));
}

}  // namespace

int64_t PackedBytes(const Parcel& parcel, DType dtype) {
  return HeaderBytes(parcel) +
         RoundUp(ByteCount(dtype, ElementCount(parcel.box.shape)), kWordBytes);
}

std::byte* WriteParcelHeader(const Parcel& parcel, DType dtype, std::byte* out) {
  // The padding would otherwise send whatever the memory held before.
  std::memset(out + PackedBytes(parcel, dtype) - kWordBytes, 0, kWordBytes);
  const auto put = [&](int64_t word) {
    std::memcpy(out, &word, kWordBytes);
    out += kWordBytes;
  };
  put(static_cast<int64_t>(parcel.tensor));
  put(parcel.share);
  for (const int64_t offset : parcel.box.offset) put(offset);
  for (const int64_t extent : parcel.box.shape) put(extent);
  return out;
}

void ForEachParcel(ByteSpan packet, const Source& source,
                   const std::function<void(const Parcel&, const std::byte* data)>& visit) {
  Parcel parcel;
  while (!packet.empty()) {
    const std::byte* at = packet.data();
    const auto take = [&] { return LoadScalar<int64_t>(std::exchange(at, at + kWordBytes)); };
    parcel.tensor = take();
    parcel.share = take();
    const TensorInfo& tensor = source.tensors().at(parcel.tensor);
    for (Dims* dims : {&parcel.box.offset, &parcel.box.shape}) {
      dims->resize(tensor.shape.size());
      for (int64_t& number : *dims) number = take();
    }
    visit(parcel, at);
    packet = packet.subspan(PackedBytes(parcel, tensor.dtype));
  }
}

}  // namespace shardkeep
