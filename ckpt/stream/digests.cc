#include "ckpt/stream/digests.h"

#include <atomic>

#include "ckpt/digest/crc64.h"
#include "ckpt/stream/stream.h"

namespace shardkeep {

uint64_t DigestOf(const Source& source, size_t tensor, int threads) {
  const TensorInfo& info = source.tensors()[tensor];
  if (info.digest) return *info.digest;
  std::atomic<uint64_t> remainder = 0;
  const StreamRequest request = WholeTensor(source, tensor);
  Stream(source, {&request, 1}, {.threads = info.size_bytes() > 4 * kMiB ? threads : 1},
         [&](const StreamChunk& chunk) {
           remainder ^= ShiftRemainder(CrcRemainder(chunk.data),
                                       info.size_bytes() - chunk.position - std::ssize(chunk.data));
         });
  return CrcFromRemainder(remainder, info.size_bytes());
}

uint64_t DigestOfObject(const Source& source, size_t object) {
  if (const std::optional<uint64_t> stored = source.objects()[object].digest) return *stored;
  uint64_t digest = 0;
  StreamObject(source, object, [&](int64_t, ByteSpan data) { digest = Crc64(data, digest); });
  return digest;
}

}  // namespace shardkeep
