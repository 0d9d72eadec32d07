#include "convert/side_files/export.h"

#include <algorithm>

#include <fmt/core.h>

#include "convert/side_files/names.h"
#include "convert/side_files/search.h"

namespace shardkeep {

std::vector<ExportFile> ExportedSideFiles(const Source& source, const std::string& prefix) {
  const auto object_of = [](std::string_view name) {
    return fmt::format("{}{}", kFilePrefix, name);
  };
  const std::vector<std::string> names = SideFileNames(source);
  const bool has_config = std::ranges::count(names, kHfConfigName) > 0;
  const std::vector<std::string> paths = PathsInCheckpoint(
      names, has_config ? source.ReadObject(object_of(kHfConfigName)).AsBytes() : "");
  std::vector<ExportFile> files;
  files.reserve(names.size());
  for (size_t i = 0; i < names.size(); ++i)
    files.push_back(ObjectFile(prefix + paths[i], source, source.ObjectIndex(object_of(names[i]))));
  return files;
}

}  // namespace shardkeep
