// Megatron's checkpoints, under Megatron's own names.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/export.h"
#include "convert/layout/layout.h"

namespace shardkeep {

// A run directory or one iteration's, by the names in it, so a damaged one counts.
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

// Of a source that has Megatron's names. The files keep what they need of it alive.
std::vector<ExportFile> PlanMegatronExport(const SourcePtr& source,
                                           const std::optional<Layout>& layout,
                                           const Context& context);

}  // namespace shardkeep
