#include "convert/containers/metadata.h"

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/json_file.h"

namespace shardkeep {

Attributes AuthorsMetadata(const Source& source) {
  Attributes metadata = source.contents().metadata;
  std::erase_if(metadata, [](const auto& entry) {
    const auto& [key, text] = entry;
    return key.starts_with("shardkeep.") || key.starts_with("deepspeed.") ||
           (key == "format" && text == "pt");
  });
  return metadata;
}

std::string EncodeMetadata(const Attributes& metadata) {
  return Json(metadata).dump(-1, ' ', false, Json::error_handler_t::replace);
}

Attributes DecodeMetadata(std::string_view text, const std::string& origin) {
  const Json json = ParseJsonObject(text, origin);
  Attributes metadata;
  for (const auto& [key, value] : json.items()) {
    if (!value.is_string()) {
      Fail(ErrorKind::kCorrupt, "{}: its metadata {} is not text. Copy the checkpoint again.",
           origin, Quoted(key));
    }
    metadata[key] = value.get<std::string>();
  }
  return metadata;
}

}  // namespace shardkeep
