#pragma once

#include <cstdint>
#include <string_view>

namespace shardkeep {

// The formats that can be written.
enum class Format : uint8_t { kShardkeep, kSafetensors, kHf };

std::string_view FormatName(Format format);

// Both throw Error: kUnsupported for a format that this version cannot write.
Format ParseFormat(std::string_view name);
// By the extension; the native format if that says nothing.
Format FormatForPath(std::string_view path);

}  // namespace shardkeep
