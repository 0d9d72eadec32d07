// Reads Megatron-Bridge's run_config.yaml and NeMo 2's context/model.yaml.
#pragma once

#include <string>
#include <vector>

#include "ckpt/model/source.h"
#include "convert/rules/expression.h"

namespace shardkeep {

// Values are as Python would read them, except that a mapping with a `_target_` is that name: the
// last part alone if it is in torch, Megatron or NeMo. Another mapping is "a mapping".
struct SettingsFile {
  std::string name;                  // Such as "run_config.yaml".
  std::vector<std::string> classes;  // Of the configuration, and in NeMo also of the model.
  Variables model;                   // Empty if the file has no section for a model.
  Variables optimizer;
};

// Parses those of the two files that travel with `source`. Throws Error (kCorrupt) for one that is
// not YAML.
std::vector<SettingsFile> ReadSettingsFiles(const Source& source);

}  // namespace shardkeep
