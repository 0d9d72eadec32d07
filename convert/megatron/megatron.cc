#include "convert/megatron/megatron.h"

#include "convert/megatron/directory.h"
#include "convert/megatron/legacy.h"
#include "convert/megatron/torch_dist.h"

namespace shardkeep {

bool IsMegatronDirectory(FileSystem& fs, const std::string& path) {
  return megatron::IsIterationDirectory(fs, path) || megatron::IsRunDirectory(fs, path);
}

bool IsMegatronIteration(FileSystem& fs, const std::string& path) {
  return megatron::IsIterationDirectory(fs, path);
}

std::optional<std::string> TrackedMegatronIteration(FileSystem& fs, const std::string& run) {
  return megatron::TrackedIteration(fs, run);
}

std::vector<std::string> ListMegatronIterations(const std::string& run, const Context& context) {
  return megatron::SavedIterations(run, context);
}

SourcePtr OpenMegatron(const std::string& path, const Context& context) {
  const std::string iteration = megatron::ResolveIteration(path, context);
  return megatron::RankDirectories(context.fs(), iteration).empty()
             ? megatron::OpenTorchDist(iteration, context)
             : megatron::OpenLegacy(iteration, context);
}

}  // namespace shardkeep
