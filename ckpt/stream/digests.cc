#include "ckpt/stream/digests.h"

#include <atomic>

#include "ckpt/digest/crc64.h"
#include "ckpt/stream/stream.h"

namespace shardkeep {

uint64_t DigestOf(const Source& source, size_t tensor, int threads) {
  const TensorInfo& info = source.tensors()[tensor];
  if (info.digest) return *info.digest;
  ProgressMeter meter({}, 0);
  return DigestsOf(source, {&tensor, 1}, info.size_bytes() > 4 * kMiB ? threads : 1, meter)[0];
}

std::vector<uint64_t> DigestsOf(const Source& source, std::span<const size_t> tensors, int threads,
                                ProgressMeter& meter) {
  std::vector<StreamRequest> requests;
  for (const size_t tensor : tensors) {
    if (!source.tensors()[tensor].digest) requests.push_back(WholeTensor(source, tensor));
  }
  std::vector<std::atomic<uint64_t>> remainders(requests.size());
  StreamBudget budget{.threads = threads};
  // A large window saves opens only where several tensors have pieces in the same files.
  if (requests.size() == 1) budget.window_bytes = 32 * kMiB;
  Stream(source, requests, budget, [&](const StreamChunk& chunk) {
    const int64_t size = source.tensors()[requests[chunk.request].tensor].size_bytes();
    remainders[chunk.request] ^=
        ShiftRemainder(CrcRemainder(chunk.data), size - chunk.position - std::ssize(chunk.data));
    meter.Add(std::ssize(chunk.data));
  });
  std::vector<uint64_t> digests;
  digests.reserve(tensors.size());
  auto remainder = remainders.begin();
  for (const size_t tensor : tensors) {
    const TensorInfo& info = source.tensors()[tensor];
    if (info.digest) meter.Add(info.size_bytes());
    digests.push_back(info.digest ? *info.digest
                                  : CrcFromRemainder(*remainder++, info.size_bytes()));
  }
  return digests;
}

uint64_t DigestOfObject(const Source& source, size_t object) {
  if (const std::optional<uint64_t> stored = source.objects()[object].digest) return *stored;
  uint64_t digest = 0;
  StreamObject(source, object, [&](int64_t, ByteSpan data) { digest = Crc64(data, digest); });
  return digest;
}

}  // namespace shardkeep
