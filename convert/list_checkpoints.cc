#include <algorithm>

#include "ckpt/base/archive.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/open.h"
#include "ckpt/run_directory.h"
#include "convert/dcp/dcp_source.h"
#include "convert/deepspeed/deepspeed.h"
#include "convert/directory_formats.h"
#include "convert/hf/hf_directory.h"
#include "convert/megatron/megatron.h"
#include "convert/open_source.h"
#include "convert/path_hints.h"

namespace shardkeep {
namespace {

// Weights that have Hugging Face's names are checked with their directory.
bool IsCheckpointFileName(const std::string& name, bool in_hf_directory) {
  if (in_hf_directory)
    return name.ends_with(".pt") || name.ends_with(".pth") || name.ends_with(".ckpt");
  return HasCheckpointExtension(name) && !name.ends_with(".bin");
}

// transformers' Trainer keeps steps in a model's directory, and in each step a model, the
// optimizer's file or DeepSpeed's tag.
void AddCheckpointsIn(const std::string& directory, int levels, const Context& context,
                      std::vector<std::string>& paths) {
  FileSystem& fs = context.fs();
  const bool is_hf = IsHfDirectory(fs, directory);
  if (IsNativePath(fs, directory) || IsMegatronIteration(fs, directory) ||
      IsDeepSpeedTag(fs, directory) || (!is_hf && IsDcpDirectory(fs, directory))) {
    paths.push_back(directory);
    return;
  }
  if (is_hf) paths.push_back(directory);
  const bool is_megatron = IsMegatronDirectory(fs, directory);
  const bool is_run = is_megatron || IsDeepSpeedDirectory(fs, directory);
  if (is_run) {
    for (const std::string& name : is_megatron ? ListMegatronIterations(directory, context)
                                               : ListDeepSpeedTags(directory, context))
      paths.push_back(JoinPath(directory, name));
  }
  std::vector<std::string> names = fs.List(directory);
  std::ranges::sort(names, NaturalLess);
  for (const std::string& name : names) {
    const std::string path = JoinPath(directory, name);
    if (name.starts_with('.')) continue;
    if (IsCheckpointFileName(name, is_hf) && IsFile(fs, path)) {
      paths.push_back(path);
    } else if (!is_run && levels > 0 && SeemsCheckpointDirectory(fs, path)) {
      AddCheckpointsIn(path, levels - 1, context, paths);
    }
  }
}

}  // namespace

std::vector<std::string> ListCheckpoints(const std::string& run, const Context& context) {
  std::vector<std::string> paths = ListStepPaths(run, context);
  if (!paths.empty()) return paths;
  const std::string found = context.group().OnRoot([&] {
    if (IsDirectory(context.fs(), run)) AddCheckpointsIn(run, 2, context, paths);
    return Encode(paths);
  });
  Decode(found, paths);
  return paths;
}

}  // namespace shardkeep
