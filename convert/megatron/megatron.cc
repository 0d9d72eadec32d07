#include "convert/megatron/megatron.h"

#include "ckpt/io/path.h"
#include "convert/megatron/directory.h"
#include "convert/megatron/legacy.h"
#include "convert/megatron/side_files.h"
#include "convert/megatron/torch_dist.h"

namespace shardkeep {

bool IsMegatronDirectory(FileSystem& fs, const std::string& path) {
  return IsMegatronIteration(fs, path) || megatron::IsRunDirectory(fs, path);
}

bool IsMegatronIteration(FileSystem& fs, const std::string& path) {
  return megatron::IsIterationDirectory(fs, path) || megatron::IsNemoDirectory(fs, path);
}

std::optional<std::string> TrackedMegatronIteration(FileSystem& fs, const std::string& run) {
  return megatron::TrackedIteration(fs, run);
}

std::vector<std::string> ListMegatronIterations(const std::string& run, const Context& context) {
  return megatron::SavedIterations(run, context);
}

SourcePtr OpenMegatron(const std::string& path, const Context& context) {
  FileSystem& fs = context.fs();
  const std::string iteration = megatron::IsNemoDirectory(fs, path)
                                    ? JoinPath(path, megatron::kNemoWeightsName)
                                    : megatron::ResolveIteration(path, context);
  return megatron::WithSideFiles(megatron::RankDirectories(fs, iteration).empty()
                                     ? megatron::OpenTorchDist(iteration, context)
                                     : megatron::OpenLegacy(iteration, context),
                                 iteration, fs);
}

}  // namespace shardkeep
