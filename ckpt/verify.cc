#include "ckpt/verify.h"

#include "ckpt/agreement.h"
#include "ckpt/base/error.h"
#include "ckpt/native/native_verify.h"
#include "ckpt/open.h"
#include "ckpt/stream/stream.h"

namespace shardkeep {
namespace {

void ReadShare(const Source& source, const Context& context) {
  const Group group = context.group();
  std::vector<StreamRequest> requests;
  int64_t bytes = 0;
  for (size_t i = group.rank(); i < source.tensors().size(); i += group.size()) {
    if (source.tensors()[i].alias_of) continue;
    requests.push_back(WholeTensor(source, i));
    bytes += source.tensors()[i].size_bytes();
  }
  ProgressMeter meter(context.progress, bytes);
  Stream(
      source, requests, {.threads = context.thread_count()},
      [&](const StreamChunk& chunk) { meter.Add(std::ssize(chunk.data)); }, true);
  for (size_t i = group.rank(); i < source.objects().size(); i += group.size()) {
    StreamObject(source, i, [](int64_t, ByteSpan) {});
  }
}

template <typename Check>
VerifyReport ReportingDamage(const std::string& path, Check check) {
  try {
    return check();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    return {.damage = {{path, "", error.what()}}};
  }
}

}  // namespace

VerifyReport Verify(const Source& source, const Context& context, const VerifyOptions& options) {
  RequireSameSource(source, context.group());
  return ReportingDamage(source.path(), [&] {
    if (const auto* native = dynamic_cast<const NativeSource*>(&source)) {
      return VerifyNative(*native, context, options);
    }
    if (!options.quick) context.group().OnAll([&] { ReadShare(source, context); });
    return VerifyReport();
  });
}

VerifyReport Verify(const std::string& path, const Context& context, const VerifyOptions& options) {
  return ReportingDamage(path,
                         [&] { return Verify(*OpenCheckpoint(path, context), context, options); });
}

}  // namespace shardkeep
