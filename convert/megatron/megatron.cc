#include "convert/megatron/megatron.h"

#include "ckpt/base/error.h"

namespace shardkeep {

bool IsMegatronDirectory(FileSystem&, const std::string&) { return false; }

SourcePtr OpenMegatron(const std::string&, const Context&) {
  throw Error(ErrorKind::kUnsupported, "this version cannot read Megatron's checkpoints.");
}

bool IsOptimizerBucket(const TensorInfo&) { return false; }

SourcePtr NameOptimizerBuckets(SourcePtr source, const Context&) { return source; }

std::vector<ExportFile> PlanMegatronExport(const SourcePtr&, const std::optional<Layout>&,
                                           const Context&) {
  throw Error(ErrorKind::kUnsupported, "this version cannot write Megatron's checkpoints.");
}

}  // namespace shardkeep
