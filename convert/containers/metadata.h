// Carries the metadata of a safetensors header through formats that have no place for it.
#pragma once

#include <string>
#include <string_view>

#include "ckpt/model/source.h"

namespace shardkeep {

// Returns the metadata of `source` that came from its author, without the entries that Shardkeep's
// own readers and writers add.
Attributes AuthorsMetadata(const Source& source);

// Returns `metadata` as the text of a JSON object.
std::string EncodeMetadata(const Attributes& metadata);

// Returns the metadata that EncodeMetadata has turned into `text`. Throws Error (kCorrupt), naming
// `origin`, unless `text` is a JSON object of strings.
Attributes DecodeMetadata(std::string_view text, const std::string& origin);

}  // namespace shardkeep
