#pragma once

#include <map>
#include <optional>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "train/data/dataset.h"

namespace shardkeep::train {

// Collective. Opens a checkpoint of any format, with Megatron's names translated. `config` is as in
// ModelFiles::Given.
SourcePtr OpenModel(const std::string& path, const std::string& config, const Context& context);

// The configuration and tokenizer files that travel with a model.
class ModelFiles {
 public:
  // Paths that take the place of what a checkpoint has: a file, or a directory with it.
  struct Given {
    std::string config;
    std::string tokenizer;
    bool may_be_gone = false;  // If so, the checkpoint's copy serves.
  };

  // Collective. `checkpoint` may be null. If it has no tokenizer, one beside the given
  // configuration is taken. Throws the same Error on all ranks, also if there is no configuration.
  ModelFiles(const Source* checkpoint, const Given& given, const Context& context);

  const std::string& config() const;
  const std::string& config_origin() const;
  std::optional<TokenizerFile> tokenizer() const;

  // As objects of a checkpoint whose weights have `dtype`.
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
