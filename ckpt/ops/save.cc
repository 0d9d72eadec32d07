#include "ckpt/save.h"

#include "ckpt/base/stopwatch.h"
#include "ckpt/native/state_writer.h"

namespace shardkeep {

SaveReport Save(const StateDict& state, const std::string& path, const Context& context,
                const SaveOptions& options) {
  const Stopwatch stopwatch;
  SaveReport report = StateWriter().Save(state, path, context, options);
  report.seconds = report.stall_seconds = stopwatch.seconds();
  return report;
}

}  // namespace shardkeep
