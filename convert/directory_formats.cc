#include "convert/directory_formats.h"

#include <algorithm>
#include <array>

#include "ckpt/base/error.h"
#include "ckpt/io/file_util.h"
#include "ckpt/open.h"
#include "convert/dcp/dcp_source.h"
#include "convert/dcp/sharded_safetensors.h"
#include "convert/deepspeed/deepspeed.h"
#include "convert/hf/hf_directory.h"
#include "convert/megatron/megatron.h"

namespace shardkeep {
namespace {

// The first that matches is read. Megatron's are distributed checkpoints with more to them.
constexpr auto kDirectoryFormats = std::to_array<DirectoryFormat>({
    {"Hugging Face", IsHfDirectory, OpenHfDirectory},
    {"Megatron", IsMegatronDirectory, OpenMegatron},
    {"DeepSpeed", IsDeepSpeedDirectory, OpenDeepSpeed},
    {"DCP", IsDcpDirectory, OpenDcp},
    {"sharded safetensors", IsShardedSafetensorsDirectory, OpenShardedSafetensors},
});

}  // namespace

const DirectoryFormat* FindDirectoryFormat(FileSystem& fs, const std::string& directory) {
  const auto* format = std::ranges::find_if(
      kDirectoryFormats, [&](const auto& each) { return each.matches(fs, directory); });
  return format == kDirectoryFormats.end() ? nullptr : format;
}

bool SeemsCheckpointDirectory(FileSystem& fs, const std::string& path) {
  try {
    return IsDirectory(fs, path) &&
           (IsNativePath(fs, path) || FindDirectoryFormat(fs, path) != nullptr);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace shardkeep
