// DeepSpeed's checkpoints: model.<name> and optimizer.{master,exp_avg,exp_avg_sq}.<name>.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/containers/export_file.h"

namespace shardkeep {

// A run directory or one tag's, by the names in it, so a damaged one counts.
bool IsDeepSpeedDirectory(FileSystem& fs, const std::string& path);
bool IsDeepSpeedTag(FileSystem& fs, const std::string& path);

// Returns the tag that the run names as its latest, or else the last of its only series of tags.
std::optional<std::string> LatestDeepSpeedTag(FileSystem& fs, const std::string& run);

// Returns the names of a run's tags, oldest first. One that is still being saved is noted instead.
std::vector<std::string> ListDeepSpeedTags(const std::string& run, const Context& context);

SourcePtr OpenDeepSpeed(const std::string& path, const Context& context);

// The files keep what they need of the source alive.
std::vector<ExportFile> PlanUniversalExport(const SourcePtr& source, const Context& context);

// Returns whether `name`, in a step's directory, is one that DeepSpeed or Megatron writes there.
// Megatron-DeepSpeed mixes the two.
bool IsStepEntry(const std::string& name);

}  // namespace shardkeep
