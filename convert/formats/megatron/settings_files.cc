#include "convert/formats/megatron/settings_files.h"

#include <utility>

#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "convert/formats/megatron/directory.h"
#include "convert/model/config.h"
#include "convert/model/megatron/state.h"
#include "convert/transform/derivation.h"

namespace shardkeep::megatron {
namespace {

void AddSideFile(Derivation& derivation, const std::string& object, const std::string& path,
                 FileSystem& fs) {
  if (!derivation.base->FindObject(object) && IsFile(fs, path))
    derivation.SetBytes(object, ReadFile(fs, path, kMaxSideFileBytes));
}

void AddTokenizerIn(Derivation& derivation, const std::string& directory, FileSystem& fs) {
  if (!IsDirectory(fs, directory)) return;
  for (const std::string& name : fs.List(directory)) {
    if (!name.starts_with('.'))
      AddSideFile(derivation, std::string(kFilePrefix) + name, JoinPath(directory, name), fs);
  }
}

}  // namespace

bool IsNemoDirectory(FileSystem& fs, const std::string& path) {
  const std::string weights = JoinPath(path, kNemoWeightsName);
  return IsDirectory(fs, weights) && IsIterationDirectory(fs, weights) &&
         !IsIterationDirectory(fs, path) && !IsRunDirectory(fs, path);
}

SourcePtr WithSideFiles(SourcePtr source, const std::string& iteration, FileSystem& fs) {
  Derivation derivation(source);
  AddSideFile(derivation, kBridgeSettingsObject, JoinPath(iteration, "run_config.yaml"), fs);
  AddTokenizerIn(derivation, JoinPath(iteration, "tokenizer"), fs);
  // The path may be "." or a link, and weights/ itself may be a link to another disk.
  for (const std::string& weights : {PlainPath(iteration), fs.RealPath(iteration)}) {
    const std::string context = JoinPath(ParentPath(weights), "context");
    if (BaseName(weights) != kNemoWeightsName || !IsDirectory(fs, context)) continue;
    AddSideFile(derivation, kNemoSettingsObject, JoinPath(context, "model.yaml"), fs);
    AddTokenizerIn(derivation, JoinPath(context, "nemo_tokenizer"), fs);
    break;
  }
  if (derivation.objects.size() == source->objects().size()) return source;
  return std::move(derivation).Finish();
}

}  // namespace shardkeep::megatron
