// Opens the checkpoint that a run or an evaluation starts from, and gathers the model's side files.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "train/data/dataset.h"

namespace shardkeep::train {

// Opens the checkpoint at `path`, in any format, and translates Megatron's names to those of
// transformers. `config` is the path of a config.json or of its directory, or is empty. All ranks
// must call this together.
SourcePtr OpenModel(const std::string& path, const std::string& config, const Context& context);

// The side files of a model, such as its configuration and its tokenizer, which are saved with each
// step.
class ModelFiles {
 public:
  // The paths that the user gives in place of the checkpoint's own files. Each is a file, or a
  // directory with the file, or is empty.
  struct Given {
    std::string config;
    std::string tokenizer;
    // If true and a path no longer exists, the checkpoint's copy is used.
    bool may_be_gone = false;
  };

  // Reads the side files of `checkpoint`, which may be null, and the `given` ones. The checkpoint's
  // adapter files, and its files of more than kMaxSideFileBytes, are skipped with a note. If it has
  // no tokenizer, one beside the given configuration is taken. All ranks must call this together.
  // Throws the same Error on all ranks if a file cannot be read, or if there is no configuration.
  ModelFiles(const Source* checkpoint, const Given& given, const Context& context);

  const std::string& config() const;
  const std::string& config_origin() const;
  std::optional<TokenizerFile> tokenizer() const;

  // Returns the files as the objects to save in a checkpoint, with a config.json that says that the
  // weights have `dtype`.
  std::map<std::string, Value> AsObjects(DType dtype) const;

 private:
  struct File {
    std::string bytes;
    std::string origin;
  };

  void Read(const Source* checkpoint, const Given& given, const Context& context);

  std::map<std::string, File, std::less<>> files_;
};

}  // namespace shardkeep::train
