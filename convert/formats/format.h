// The checkpoint formats that Shardkeep knows. docs/contributing.md says how to add one.
#pragma once

#include <cstdint>
#include <string_view>

// The table of formats. Each row has a constant of `Format`, and the function that returns the
// format's driver, which a folder beside this file defines.
//
// The order is that of precedence: a path is read by the first driver that recognizes it. So a
// format comes before any other that it is built on, as Megatron's is built on DCP.
// clang-format off
#define SHARDKEEP_FORMATS(ROW) \
  ROW(kShardkeep, NativeDriver) \
  ROW(kHf, HfDriver) \
  ROW(kMegatron, MegatronDriver) \
  ROW(kDeepSpeedUniversal, DeepSpeedDriver) \
  ROW(kDcp, DcpDriver) \
  ROW(kDcpSafetensors, DcpSafetensorsDriver) \
  ROW(kSafetensors, SafetensorsDriver) \
  ROW(kTorch, TorchDriver) \
  ROW(kHdf5, Hdf5Driver)
// clang-format on

namespace shardkeep {

// A checkpoint format, such as `Format::kHf`. The default value is the native format.
enum class Format : uint8_t {
#define SHARDKEEP_CONSTANT(constant, driver) constant,
  SHARDKEEP_FORMATS(SHARDKEEP_CONSTANT)
#undef SHARDKEEP_CONSTANT
};

// Returns the name by which users choose `format`, such as "hf".
std::string_view FormatName(Format format);

// Returns the format with this name, in any letter case. Throws Error (kUnsupported) unless it is
// one that can be written.
Format ParseFormat(std::string_view name);

// Returns the format that the extension of `path` implies, or else the native format.
Format FormatForPath(std::string_view path);

}  // namespace shardkeep
