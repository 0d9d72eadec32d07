#include "train/loop/model_files.h"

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
  // Takes the named file, and what the model lacks of its neighbours.
  const auto take = [&](const std::string& place, const std::string& name) {
    if (place.empty()) return;
    const std::string path = FileAt(fs, place, name);
    files_[name] = {ReadFile(fs, path, kMaxFileBytes), path};
    for (const std::string& other : fs.List(ParentPath(path))) {
      const std::string other_path = JoinPath(ParentPath(path), other);
      if (IsHfCompanionName(other) && !files_.contains(other) && IsFile(fs, other_path)) {
        files_[other] = {ReadFile(fs, other_path, kMaxFileBytes), other_path};
      }
    }
  };
  take(given.config, kConfig);
  if (!files_.contains(kConfig)) {
    Fail(ErrorKind::kNotFound,
         "{}: no config.json came with this checkpoint to say what the model is. Give one as {}.",
         checkpoint != nullptr ? checkpoint->path() : "the model", given.config_option);
  }
  take(given.tokenizer, kTokenizer);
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
