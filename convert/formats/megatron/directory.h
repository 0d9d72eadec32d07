// The directories of a Megatron run, and which iteration one stands for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/context.h"

namespace shardkeep::megatron {

inline constexpr std::string_view kFormat = "megatron";
inline constexpr std::string_view kTrackerName = "latest_checkpointed_iteration.txt";
inline constexpr std::string_view kReleaseName = "release";
inline constexpr std::string_view kBackendFileName = "metadata.json";
inline constexpr std::string_view kCommonFileName = "common.pt";

std::string IterationName(int64_t iteration);

// Returns the name of the iteration that the run's tracker names, if there is a tracker.
std::optional<std::string> TrackedIteration(FileSystem& fs, const std::string& run);

// The mp_rank_* directories of the legacy layout, sorted.
std::vector<std::string> RankDirectories(FileSystem& fs, const std::string& path);

// The file in such a directory that has the weights, or should have.
std::string RankFileName(FileSystem& fs, const std::string& path, const std::string& rank);

bool IsIterationDirectory(FileSystem& fs, const std::string& path);
bool IsRunDirectory(FileSystem& fs, const std::string& path);

// The iteration's directory that `path` is or stands for. Notes what it passes over.
std::string ResolveIteration(const std::string& path, const Context& context);

// Returns the iterations, oldest first. Unfinished ones that are newer than the tracker's are noted
// and left out.
std::vector<std::string> SavedIterations(const std::string& run, const Context& context);

}  // namespace shardkeep::megatron
