#include "convert/containers/safetensors/sharding_info.h"

#include <algorithm>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "convert/containers/json_file.h"

namespace shardkeep {
namespace {

constexpr const char* kShardingInfoKey = "DCP_SHARDING_INFO";

}  // namespace

std::optional<SavedOffsets> ReadSavedOffsets(const SafetensorsHeader& header,
                                             const std::string& path) {
  const auto record = header.metadata.find(kShardingInfoKey);
  if (record == header.metadata.end()) return std::nullopt;
  const Json json =
      ParseJsonObject(record->second, fmt::format("{}: {}", Printable(path), kShardingInfoKey));
  const auto is_offset = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= uint64_t{kMaxElements};
  };
  SavedOffsets offsets;
  for (const auto& [tensor, bytes] : header.entries) {
    const auto entry = json.find(tensor.name);
    if (entry == json.end()) continue;
    const auto list = entry->find("saved_offsets");
    if (list == entry->end() || !list->is_array() || list->size() != tensor.shape.size() ||
        !std::ranges::all_of(*list, is_offset)) {
      Fail(ErrorKind::kCorrupt, "{}: {} gives no valid offsets for tensor {}. Copy the file again.",
           Printable(path), kShardingInfoKey, Quoted(tensor.name));
    }
    Dims& dims = offsets[tensor.name];
    for (const Json& value : *list) dims.push_back(value.get<int64_t>());
  }
  return offsets;
}

void EraseSavedOffsets(Attributes& metadata) {
  metadata.erase(kShardingInfoKey);
  metadata.erase("DCP_VERSION");
}

}  // namespace shardkeep
