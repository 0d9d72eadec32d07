// Reads Megatron-Bridge's run_config.yaml and NeMo 2's context/model.yaml.
#pragma once

#include <string>
#include <vector>

#include "ckpt/model/source.h"
#include "convert/rules/expression.h"

namespace shardkeep {

// The settings in one YAML file. Values are as Python would read them, except for mappings. One
// with a `_target_` becomes that name, shortened to its last component if it is in torch, Megatron
// or NeMo. An empty one becomes None, and any other the string "a mapping".
struct SettingsFile {
  std::string name;  // The file's name, such as "run_config.yaml".
  // The `_target_` of the model's configuration, and for NeMo also that of the model.
  std::vector<std::string> classes;
  Variables model;  // The model's settings. It is empty if the file has no section for a model.
  Variables optimizer;
};

// Parses whichever of the two files `source` has among its side files. Throws Error (kCorrupt) for
// one that is not YAML, and kUnsupported for one that is too large.
std::vector<SettingsFile> ReadSettingsFiles(const Source& source);

}  // namespace shardkeep
