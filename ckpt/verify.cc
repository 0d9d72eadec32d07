#include "ckpt/verify.h"

#include "ckpt/base/error.h"
#include "ckpt/foreign_verify.h"
#include "ckpt/native/native_verify.h"
#include "ckpt/open.h"
#include "ckpt/same_checkpoint.h"

namespace shardkeep {
namespace {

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
    return VerifyForeign(source, context, options);
  });
}

VerifyReport Verify(const std::string& path, const Context& context, const VerifyOptions& options) {
  return ReportingDamage(path,
                         [&] { return Verify(*OpenCheckpoint(path, context), context, options); });
}

}  // namespace shardkeep
