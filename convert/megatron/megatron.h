// Megatron's checkpoints, under Megatron's own names.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/export.h"
#include "convert/layout/layout.h"

namespace shardkeep {

// The objects that hold the settings of Megatron-Bridge and of NeMo 2, which store no arguments.
inline constexpr const char* kBridgeSettingsObject = "files/run_config.yaml";
inline constexpr const char* kNemoSettingsObject = "files/context/model.yaml";

// Whether `path` is the directory of a run or of one iteration. NeMo's counts as an iteration. Only
// the names in it are looked at, so a damaged one counts.
bool IsMegatronDirectory(FileSystem& fs, const std::string& path);
bool IsMegatronIteration(FileSystem& fs, const std::string& path);

// Returns the name of the iteration that the run's tracker names, if there is a tracker.
std::optional<std::string> TrackedMegatronIteration(FileSystem& fs, const std::string& run);

// The names of a run's iterations, oldest first. One that is still being saved is noted instead.
std::vector<std::string> ListMegatronIterations(const std::string& run, const Context& context);

// Whatever the layout on disk, tensors have the names and global shapes of torch_dist, and the
// stored arguments are the object "args".
SourcePtr OpenMegatron(const std::string& path, const Context& context);

// Whether this is a flat buffer of the distributed optimizer, which has uninitialised padding.
bool IsOptimizerBucket(const TensorInfo& tensor);

// Replaces such buffers by optimizer.state.{param,exp_avg,exp_avg_sq}.<weight>, and proves the
// names against the weights. A source without buffers is returned as it is. Throws Error
// (kUnsupported), with the reason, if the names cannot be proved.
SourcePtr NameOptimizerBuckets(SourcePtr source, const Context& context);

struct MegatronExport {
  SourcePtr state;  // What the files hold, with the arguments as they are written.
  std::vector<ExportFile> files;
};

// The source must have Megatron's names. The files keep what they need of it alive.
MegatronExport PlanMegatronExport(const SourcePtr& source, const std::optional<Layout>& layout,
                                  const Context& context);

}  // namespace shardkeep
