#include "convert/formats/hf/hf_export.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "convert/containers/json_file.h"
#include "convert/containers/safetensors/safetensors_writer.h"
#include "convert/formats/format.h"
#include "convert/formats/hf/file_names.h"
#include "convert/model/config.h"

namespace shardkeep {

std::vector<std::vector<size_t>> DivideIntoShards(const Source& source, int64_t max_shard_bytes) {
  std::vector<std::vector<size_t>> shards(1);
  int64_t filled = 0;
  for (size_t i = 0; i < source.tensors().size(); ++i) {
    const int64_t size = source.tensors()[i].size_bytes();
    if (filled > 0 && filled + size > max_shard_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(i);
    filled += size;
  }
  return shards;
}

std::vector<ExportFile> PlanHfExport(const Source& source, int64_t max_shard_bytes) {
  const std::optional<std::string> config = ReadConfigText(source);
  if (!config) {
    Fail(ErrorKind::kInvalidArgument,
         {{"To supply it", {Set(Option::kConfig)}},
          {"To write only the tensors, in one file",
           {Set(Option::kFormat, {std::string(FormatName(Format::kSafetensors))})}}},
         "{}: no config.json came with this checkpoint, and transformers needs one.",
         source.path());
  }
  std::vector<ExportFile> files;
  const std::vector<std::vector<size_t>> shards = DivideIntoShards(source, max_shard_bytes);
  Json weight_map = Json::object();
  int64_t total_bytes = 0;
  for (int64_t i = 0; i < std::ssize(shards); ++i) {
    const std::string name =
        shards.size() == 1 ? std::string(kHfWeightsName) : HfShardName(i, std::ssize(shards));
    files.push_back(SafetensorsFile(name, source, shards[i], {{"format", "pt"}}));
    for (const size_t tensor : shards[i]) {
      weight_map[source.tensors()[tensor].name] = name;
      total_bytes += source.tensors()[tensor].size_bytes();
    }
  }
  if (shards.size() > 1) {
    const Json index = {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", weight_map}};
    files.push_back(TextFile(std::string(kHfIndexName), index.dump(2) + "\n"));
  }
  for (size_t i = 0; i < source.objects().size(); ++i) {
    const ObjectInfo& object = source.objects()[i];
    if (!IsSideFile(object)) continue;
    const std::string name = object.name.substr(kFilePrefix.size());
    files.push_back(object.name == kConfigObject ? TextFile(name, ConfigForExport(*config))
                                                 : ObjectFile(name, source, i));
  }
  return files;
}

}  // namespace shardkeep
