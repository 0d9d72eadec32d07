#include "train/loop/model_files.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "convert/hf/config.h"
#include "convert/hf/file_names.h"
#include "convert/open_source.h"
#include "train/state/starting_point.h"

namespace shardkeep::train {
namespace {

constexpr const char* kConfig = kHfConfigName.data();
constexpr const char* kTokenizer = "tokenizer.json";
constexpr int64_t kMaxFileBytes = 256 * kMiB;

bool IsTokenizersName(std::string_view name) {
  return IsHfCompanionName(name) && name != kConfig && name != "generation_config.json";
}

std::string FileAt(FileSystem& fs, const std::string& place, const std::string& name) {
  return IsDirectory(fs, place) ? JoinPath(place, name) : place;
}

}  // namespace

SourcePtr OpenModel(const std::string& path, const std::string& config, const Context& context) {
  std::optional<std::string> text;
  if (!config.empty()) {
    text = context.group().OnRoot([&] {
      const std::string file = FileAt(context.fs(), config, kConfig);
      std::string bytes = ReadFile(context.fs(), file, kMaxFileBytes);
      ParseModelConfig(bytes, file);
      return bytes;
    });
  }
  return WithHfNames(OpenSource(path, context), context, text);
}

ModelFiles::ModelFiles(const Source* checkpoint, const Given& given, const Context& context) {
  context.group().OnAll([&] { Read(checkpoint, given, context); });
}

void ModelFiles::Read(const Source* checkpoint, const Given& given, const Context& context) {
  FileSystem& fs = context.fs();
  if (checkpoint != nullptr) {
    for (const ObjectInfo& object : checkpoint->objects()) {
      if (!IsFileObject(object)) continue;
      const std::string name = object.name.substr(kFilePrefix.size());
      files_[name] = {checkpoint->ReadObject(object.name).AsBytes(),
                      checkpoint->path() + ": " + name};
    }
  }
  // Reads the named file, and returns its directory if it differs from the one that it replaces.
  const auto take = [&](const std::string& place, const std::string& name) -> std::string {
    if (place.empty() || (given.may_be_gone && files_.contains(name) && !fs.Stat(place))) return "";
    const std::string path = FileAt(fs, place, name);
    std::string bytes = ReadFile(fs, path, kMaxFileBytes);
    const bool differs = !files_.contains(name) || files_[name].bytes != bytes;
    files_[name] = {std::move(bytes), path};
    return differs || name == kConfig ? ParentPath(path) : "";
  };
  const auto take_all = [&](const std::string& directory, bool (*is_wanted)(std::string_view)) {
    for (const std::string& name : fs.List(directory)) {
      const std::string path = JoinPath(directory, name);
      if (is_wanted(name) && !files_.contains(name) && IsFile(fs, path)) {
        files_[name] = {ReadFile(fs, path, kMaxFileBytes), path};
      }
    }
  };

  // A tokenizer's files belong together, and all come from one place.
  const std::string beside_config = take(given.config, kConfig);
  if (!beside_config.empty() && !files_.contains(kTokenizer))
    take_all(beside_config, IsHfCompanionName);
  if (!files_.contains(kConfig)) {
    Fail(ErrorKind::kNotFound,
         "{}: no config.json came with this checkpoint to say what the model is. Give one as {}.",
         checkpoint != nullptr ? checkpoint->path() : "the model", given.config_option);
  }
  if (const std::string directory = take(given.tokenizer, kTokenizer); !directory.empty()) {
    std::erase_if(files_, [](const auto& file) {
      return IsTokenizersName(file.first) && file.first != kTokenizer;
    });
    // Beside a file with another name, they may well be another tokenizer's.
    if (BaseName(files_[kTokenizer].origin) == kTokenizer) take_all(directory, IsTokenizersName);
  }
}

const std::string& ModelFiles::config() const { return files_.at(kConfig).bytes; }

const std::string& ModelFiles::config_origin() const { return files_.at(kConfig).origin; }

std::optional<TokenizerFile> ModelFiles::tokenizer() const {
  const auto found = files_.find(kTokenizer);
  if (found == files_.end()) return std::nullopt;
  return TokenizerFile{found->second.bytes, found->second.origin};
}

std::map<std::string, Value> ModelFiles::AsObjects(DType dtype) const {
  std::map<std::string, Value> objects;
  for (const auto& [name, file] : files_) {
    objects[std::string(kFilePrefix) + name] =
        Value::Bytes(name == kConfig ? WithConfigDType(file.bytes, dtype) : file.bytes);
  }
  return objects;
}

}  // namespace shardkeep::train
