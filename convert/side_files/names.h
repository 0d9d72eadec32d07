// Side files are the files that travel with a model's weights through every format, such as
// config.json and the tokenizer. This header says what can be told from their names.
// docs/model-files.md describes the rules.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

inline constexpr std::string_view kHfConfigName = "config.json";
// sentence-transformers lists a model's extra modules, such as its pooling, in this file.
inline constexpr std::string_view kModulesName = "modules.json";
// An export to a training framework's format puts side files into this subdirectory if they would
// not be found again beside the checkpoint's own files.
inline constexpr std::string_view kSpareDirectory = "shardkeep-files";

// What a library uses a file for, if it looks for the file by its name.
enum class FileRole : uint8_t {
  kOther,
  kConfig,
  kVocabulary,         // A tokenizer's tokens, such as tokenizer.json or spiece.model.
  kTokenizerSettings,  // A file that names a tokenizer's class or its special tokens.
  kTokenizerPart,      // A file that is of no use without a vocabulary, such as merges.txt.
  kChatTemplate,
  kProcessor,     // The settings for preparing images, audio or video.
  kAdapter,       // A PEFT adapter's settings and weights.
  kQuantization,  // The settings by which the weights beside the file are quantized.
  kSettings,      // Other settings of the model, such as generation_config.json.
};

// Returns the role of the file `name`, which is a path relative to the model's directory.
FileRole RoleOfFile(const std::string& name);

// Returns whether `name` is a file of a tokenizer. Chat templates count as such files.
bool IsTokenizerFile(const std::string& name);

// Returns whether `name` has an extension under which weights are commonly stored, and is no file
// of a tokenizer.
bool HasWeightsExtension(const std::string& name);

// Returns whether `name`, a file's path relative to the model's directory, can be a side file. It
// cannot if it is no plain path inside that directory, or if it is known to be hidden, a log,
// training state or a copy of the weights.
bool IsSideFileName(std::string_view name);

// Returns whether `object` holds a file whose name IsSideFileName accepts. Exports write such
// objects as files.
bool IsSideFile(const ObjectInfo& object);

// Returns the sorted names of the side files of `source`, without the prefix of file objects.
std::vector<std::string> SideFileNames(const Source& source);

}  // namespace shardkeep
