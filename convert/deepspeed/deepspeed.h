// DeepSpeed's checkpoints: model.<name> and optimizer.{master,exp_avg,exp_avg_sq}.<name>.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/export.h"

namespace shardkeep {

// A run directory or one tag's, by the names in it, so a damaged one counts.
bool IsDeepSpeedDirectory(FileSystem& fs, const std::string& path);
bool IsDeepSpeedTag(FileSystem& fs, const std::string& path);

// Returns the tag that the run names as its latest, or else the last of its only series of tags.
std::optional<std::string> LatestDeepSpeedTag(FileSystem& fs, const std::string& run);

// Returns the names of a run's tags, oldest first. One that is still being saved is noted instead.
std::vector<std::string> ListDeepSpeedTags(const std::string& run, const Context& context);

SourcePtr OpenDeepSpeed(const std::string& path, const Context& context);

// Returns whether the tensors are the slices of model-parallel ranks, in whatever format they are.
bool HasModelParallelSlices(const Source& source);

// Returns a clause that says which master weights were found not to round to their weights when
// DeepSpeed's checkpoint was opened, if any were.
std::optional<std::string> DeepSpeedMasterMismatch(const Source& source);

// The files keep what they need of the source alive.
std::vector<ExportFile> PlanUniversalExport(const SourcePtr& source, const Context& context);

}  // namespace shardkeep
