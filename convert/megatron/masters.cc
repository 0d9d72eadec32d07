#include "convert/megatron/masters.h"

#include <string>

#include "ckpt/base/bytes.h"
#include "ckpt/memory/cast.h"
#include "ckpt/memory/compare.h"

namespace shardkeep::megatron {
namespace {

Elements Rounded(Elements from, DType dtype, int64_t count, std::string& room) {
  if (from.dtype == dtype) return from;
  room.resize(ByteCount(dtype, count));
  CastElements(from.dtype, AsBytes(from.bytes).data(), dtype, AsMutableBytes(room).data(), count);
  return {dtype, room};
}

}  // namespace

bool RoundTo(Elements masters, DType trained, Elements weights) {
  const int64_t count = std::ssize(weights.bytes) / ByteCount(weights.dtype, 1);
  std::string first;
  std::string second;
  const Elements rounded =
      Rounded(Rounded(masters, trained, count, first), weights.dtype, count, second);
  // The second comparison lets NaNs differ in their bits.
  return rounded.bytes == weights.bytes ||
         CompareElements(weights.dtype, AsBytes(rounded.bytes).data(), weights.dtype,
                         AsBytes(weights.bytes).data(), count, Tolerance{})
                 .count == 0;
}

}  // namespace shardkeep::megatron
