#include "ckpt/hash.h"

#include "ckpt/base/fail.h"
#include "ckpt/base/parallel.h"
#include "ckpt/base/progress.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/digest/sha256.h"
#include "ckpt/stream/stream.h"

namespace shardkeep {
namespace {

TensorHashes HashTensor(const Source& source, size_t tensor, ProgressMeter& meter) {
  TensorHashes hashes;
  Sha256 sha256;
  const StreamRequest request = WholeTensor(source, tensor);
  // One thread gets the chunks in order.
  Stream(source, {&request, 1}, {.threads = 1}, [&](const StreamChunk& chunk) {
    hashes.digest = Crc64(chunk.data, hashes.digest);
    sha256.Add(chunk.data);
    meter.Add(std::ssize(chunk.data));
  });
  hashes.sha256 = sha256.Finish();
  const TensorInfo& info = source.tensors()[tensor];
  if (info.digest.value_or(hashes.digest) != hashes.digest) {
    Fail(ErrorKind::kCorrupt,
         "{}: the bytes of {} do not give its recorded digest. Use an earlier checkpoint.",
         source.path(), Quoted(info.name));
  }
  return hashes;
}

}  // namespace

std::vector<TensorHashes> HashTensors(const Source& source, const Context& context) {
  const std::vector<TensorInfo>& tensors = source.tensors();
  std::vector<TensorHashes> hashes(tensors.size());
  ProgressMeter meter(context.progress, source.contents().TensorBytes());
  ParallelFor(std::ssize(tensors), context.thread_count(), [&](int64_t i) {
    if (!tensors[i].alias_of) hashes[i] = HashTensor(source, i, meter);
  });
  source.FinishReads({.threads = context.thread_count()});
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (const auto& target = tensors[i].alias_of) hashes[i] = hashes[source.TensorIndex(*target)];
  }
  return hashes;
}

}  // namespace shardkeep
