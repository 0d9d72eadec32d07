#include "convert/formats/torch/torch_source.h"

#include <set>

#include "ckpt/io/path.h"
#include "convert/containers/metadata.h"
#include "convert/formats/torch/flatten.h"

namespace shardkeep {
namespace {

std::set<std::string> WholeObjects(const TorchFile& file, const FileSet& files) {
  std::set<std::string> names;
  const auto entry = file.extras.find(std::string(kWholeObjectsEntry));
  if (entry == file.extras.end()) return names;
  const std::string list = files.ReadBytes(entry->second);
  for (size_t at = 0; at < list.size();) {
    const size_t end = std::min(list.find('\0', at), list.size());
    names.insert(list.substr(at, end - at));
    at = end + 1;
  }
  return names;
}

}  // namespace

SourcePtr OpenTorch(const std::string& path, const Context& context) {
  const bool is_bare = path.find('/') == std::string::npos;
  Assembly assembly(context, "torch", path, is_bare ? "" : ParentPath(path));
  assembly.ExpectNameClashes();
  const TorchFile file = ReadTorchFile(assembly.files(), assembly.files().Add(BaseName(path)));
  const Nesting nesting =
      AddState(assembly, "", file.root, file, WholeObjects(file, assembly.files()));
  if (!nesting.IsImplied()) assembly.SetMetadata(std::string(kNestingKey), EncodeNesting(nesting));
  for (const auto& [name, record] : file.extras) {
    if (name.starts_with(kFilePrefix)) assembly.AddBytes(name, record);
    if (name != kCarriedMetadataEntry) continue;
    for (const auto& [key, text] : DecodeMetadata(assembly.files().ReadBytes(record), path))
      assembly.SetMetadata(key, text);
  }
  return std::move(assembly).Finish();
}

}  // namespace shardkeep
