#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/io/file_system.h"
#include "ckpt/model/source.h"
#include "convert/rules/expression.h"

namespace shardkeep {

inline constexpr std::string_view kConfigObject = "files/config.json";

// Of a configuration, a tokenizer or any other file that travels with a model.
inline constexpr int64_t kMaxSideFileBytes = 256 * kMiB;

// What Shardkeep needs to know from a config.json.
struct ModelConfig {
  std::string model_type;
  std::string weights_file;              // "transformers_weights", or empty.
  std::map<std::string, int64_t> sizes;  // Every top-level integer.
  bool is_quantized = false;
  Variables values;  // All of it.

  // Returns a top-level setting, or null if there is none.
  const Value* Find(std::string_view key) const {
    const auto found = values.find(key);
    return found != values.end() ? &found->second : nullptr;
  }
};

// Throws Error (kCorrupt), naming `origin`.
ModelConfig ParseModelConfig(std::string_view text, const std::string& origin);

// The text of a config.json that is given as a file or by its directory, once it has been parsed.
std::string ReadConfigAt(FileSystem& fs, const std::string& place);

// Of the source's configuration file, if it has one.
std::optional<std::string> ReadConfigText(const Source& source);
std::optional<ModelConfig> ReadModelConfig(const Source& source);

// As transformers writes it. Values are None, bools, numbers, strings, lists and dicts.
std::string FormatConfig(const Variables& values);

// Returns whether the configuration, or that of its language model, names another dtype.
bool NamesOtherDType(const ModelConfig& config, DType dtype);

// These edit the text in place, and leave all else as it was typed.
// transformers casts the weights that it loads to the dtype that the configuration names.
std::string WithConfigDType(std::string_view text, DType dtype);
// Sets a number or a truth value in the configuration and in that of its language model, wherever
// it stands. If it stands in neither, it is added. `json` is the new value as JSON.
std::string WithConfigSetting(std::string_view text, std::string_view key, std::string_view json);

// An export has the standard file names, whatever the source's were. It also has no byte-order
// mark, which transformers would refuse.
std::string ConfigForExport(std::string_view text);

// True if the two differ by no more than an export, and if allowed a cast, would change.
bool ConfigsAreEquivalent(std::string_view a, std::string_view b, bool allow_cast);

}  // namespace shardkeep
