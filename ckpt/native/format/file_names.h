// The names of the files in a native checkpoint's directory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

inline constexpr std::string_view kManifestName = "manifest";

std::string ShardName(uint64_t save_id, int64_t file);  // "shard-<save id>-00003.h5"
std::string PendingName(uint64_t save_id);              // "pending-<save id>"
std::string MarkerName(uint64_t save_id);               // "abandoned-<save id>"

// The save id, if `name` is exactly such a name.
std::optional<uint64_t> ParseShardName(std::string_view name);
std::optional<uint64_t> ParsePendingName(std::string_view name);
std::optional<uint64_t> ParseMarkerName(std::string_view name);

// A checkpoint's directory within a run: "step-00001000".
std::string StepName(int64_t step);
std::optional<int64_t> ParseStepName(std::string_view name);

// True for the manifest, a shard, a pending file or the marker of an abandoned step.
bool IsNativeFileName(std::string_view name);

}  // namespace shardkeep
