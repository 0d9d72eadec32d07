#include "convert/given_files.h"

#include <utility>

#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "convert/companions.h"
#include "convert/hf/config.h"
#include "convert/transform/derivation.h"

namespace shardkeep {

SourcePtr WithGivenFiles(SourcePtr source, const std::string& path, FileSystem& fs) {
  Derivation derivation(std::move(source));
  const bool is_directory = IsDirectory(fs, path);
  for (const std::string& name : is_directory ? fs.List(path) : std::vector<std::string>()) {
    if (!IsHfCompanionName(name)) continue;
    derivation.SetBytes(std::string(kFilePrefix) + name,
                        ReadFile(fs, JoinPath(path, name), kMaxCompanionBytes));
  }
  derivation.SetBytes(std::string(kConfigObject), ReadConfigAt(fs, path));
  return std::move(derivation).Finish();
}

}  // namespace shardkeep
