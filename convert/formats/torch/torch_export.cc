#include "convert/formats/torch/torch_export.h"

#include <utility>

#include "convert/containers/metadata.h"
#include "convert/containers/pickle/pickle_writer.h"
#include "convert/containers/torch/nesting.h"
#include "convert/formats/torch/torch_archive.h"
#include "convert/formats/torch/torch_source.h"
#include "convert/side_files/names.h"

namespace shardkeep {
namespace {

ExportFile FileOf(std::string name, const Source& source, ZipPlan archive) {
  std::vector<ZipPlan> archives;
  archives.push_back(std::move(archive));
  return ZipFile(std::move(name), source, std::move(archives));
}

}  // namespace

ExportFile TorchSaveFile(std::string name, const Source& source, const Value& root,
                         const std::set<std::string>& trusted) {
  return FileOf(std::move(name), source, PlanTorchArchive(source, root, trusted));
}

ExportFile TorchExport(std::string name, const Source& source, const Context& context) {
  std::vector<ZipItem> extras;
  for (size_t i = 0; i < source.objects().size(); ++i) {
    const ObjectInfo& object = source.objects()[i];
    if (IsSideFile(object)) extras.push_back({.name = object.name, .object = i});
  }
  if (const Attributes carried = AuthorsMetadata(source); !carried.empty())
    extras.push_back({std::string(kCarriedMetadataEntry), EncodeMetadata(carried)});
  std::string whole;
  std::vector<std::string> stand_ins;
  const auto value_of = [&](const std::string& leaf) {
    if (const std::optional<size_t> tensor = source.FindTensor(leaf)) return Reference(*tensor);
    Value value = ReadForPickle(source, leaf);
    if (NeedsStandIn(value)) stand_ins.push_back(leaf);
    if (value.kind() >= Value::Kind::kList) whole += leaf + '\0';
    return value;
  };
  const Value root = BuildNested(NestPickled(source), value_of, /*tag_state_dicts=*/true);
  NoteStandIns(stand_ins, context);
  if (!whole.empty()) extras.push_back({std::string(kWholeObjectsEntry), std::move(whole)});
  return FileOf(std::move(name), source, PlanTorchArchive(source, root, {}, std::move(extras)));
}

}  // namespace shardkeep
