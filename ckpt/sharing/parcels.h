// The contents of the packets in which the ranks of a load pass tensors on. A packet holds parcels,
// and a parcel is a header followed by the row-major bytes of a box, in the stored dtype.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "ckpt/model/source.h"

namespace shardkeep {

// A part of a share of a tensor.
struct Parcel {
  size_t tensor = 0;
  uint32_t share = 0;  // The number of the share in the tensor's pattern.
  Box box;
};

// Returns the size of `parcel` in a packet. It keeps the next parcel aligned for any dtype.
int64_t PackedBytes(const Parcel& parcel, DType dtype);

// Writes all of `parcel` to `out` but its data, and returns the address for that.
std::byte* WriteParcelHeader(const Parcel& parcel, DType dtype, std::byte* out);

// Calls `visit` with each parcel of `packet` and the address of its data. The packet must have been
// checked, and made for the same `source`.
void ForEachParcel(ByteSpan packet, const Source& source,
                   const std::function<void(const Parcel&, const std::byte* data)>& visit);

}  // namespace shardkeep
