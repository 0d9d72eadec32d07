// The files that travel with a model's weights through every format, here called its side files.
// This header says what can be told from their names. docs/model-files.md describes the rules.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

inline constexpr std::string_view kHfConfigName = "config.json";
// sentence-transformers lists the further modules of a model in this file.
inline constexpr std::string_view kModulesName = "modules.json";
// Another tool's checkpoint keeps in this subdirectory the side files that cannot lie beside it.
inline constexpr std::string_view kSpareDirectory = "shardkeep-files";

// What a library uses a file for, if it looks for the file by its name.
enum class FileRole : uint8_t {
  kOther,
  kConfig,
  kVocabulary,         // A tokenizer's tokens, such as tokenizer.json or spiece.model.
  kTokenizerSettings,  // These name a tokenizer's class and its special tokens.
  kTokenizerPart,      // These are of no use without a vocabulary, such as merges.txt.
  kChatTemplate,
  kProcessor,     // How images, audio or video are prepared.
  kAdapter,       // A PEFT adapter's settings and weights.
  kQuantization,  // How the weights beside the file are quantized.
  kSettings,      // Other settings of the model, such as generation_config.json.
};

// `name` is relative to the model's directory.
FileRole RoleOfFile(const std::string& name);

// True for every file of a tokenizer, including its chat templates.
bool IsTokenizerFile(const std::string& name);

// True if `name` has an extension under which weights are commonly stored.
bool HasWeightsExtension(const std::string& name);

// False if `name`, a file's path relative to the model's directory, is not a plain path inside that
// directory, or if it is known to be hidden, a log, training state or a copy of the weights.
bool IsSideFileName(std::string_view name);

// True for a file object with such a name. Exports write these objects as files.
bool IsSideFile(const ObjectInfo& object);

// Returns the sorted names of the side files of `source`, without the prefix of file objects.
std::vector<std::string> SideFileNames(const Source& source);

}  // namespace shardkeep
