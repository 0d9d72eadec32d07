#include "convert/deepspeed/deepspeed.h"

#include "ckpt/base/error.h"
#include "convert/torch/apex.h"

namespace shardkeep {

bool IsDeepSpeedDirectory(FileSystem&, const std::string&) { return false; }

SourcePtr OpenDeepSpeed(const std::string&, const Context&) {
  throw Error(ErrorKind::kUnsupported, "this version cannot read DeepSpeed's checkpoints.");
}

std::vector<ExportFile> PlanUniversalExport(const SourcePtr&, const Context&) {
  throw Error(ErrorKind::kUnsupported, "this version cannot write DeepSpeed's checkpoints.");
}

bool AddApexState(Assembly&, const std::string&, const Value&, const TorchFile&) { return false; }

}  // namespace shardkeep
