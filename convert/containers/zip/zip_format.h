// The constants of the zip format that its reader and its writer share.
#pragma once

#include <cstdint>
#include <string_view>

namespace shardkeep {

inline constexpr std::string_view kZipLocalHeader = "PK\3\4";
inline constexpr std::string_view kZipDescriptor = "PK\7\x08";
inline constexpr std::string_view kZipCentralHeader = "PK\1\2";
inline constexpr std::string_view kZip64End = "PK\6\6";
inline constexpr std::string_view kZip64Locator = "PK\6\7";
inline constexpr std::string_view kZipEnd = "PK\5\6";

// The fixed sizes of the zip structures, without the names and extra fields that follow headers.
inline constexpr int64_t kZipLocalHeaderBytes = 30;
inline constexpr int64_t kZipCentralHeaderBytes = 46;
inline constexpr int64_t kZip64EndBytes = 56;
inline constexpr int64_t kZip64LocatorBytes = 20;
inline constexpr int64_t kZipEndBytes = 22;

// A 32-bit field with the value kZipSaturated has its real value in the extra field whose id is
// kZip64ExtraId.
inline constexpr uint32_t kZipSaturated = 0xFFFFFFFF;
inline constexpr uint16_t kZip64ExtraId = 1;

}  // namespace shardkeep
