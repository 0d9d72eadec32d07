// What `convert` and `reshard` share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "apps/command.h"

namespace shardkeep {

// As typed.
struct ConversionArguments {
  std::string source;
  std::string target;
  std::optional<std::string> format;
  std::optional<std::string> layout;
  std::optional<std::string> rules;
  std::optional<std::string> config;
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  std::vector<std::string> renames;
  std::optional<std::string> names;
  std::optional<std::string> dtype;
  std::optional<std::string> max_memory;
  std::optional<std::string> max_shard_size;
  bool master_weights = false;
  std::vector<std::string> keep_dtype;
  std::vector<std::string> take_first;
  bool allow_incomplete = false;
  bool overwrite = false;
  bool dry_run = false;
};

// SRC and DST, then `own`, then the options of both commands.
std::vector<Argument> ConversionOptions(ConversionArguments& into,
                                        const std::vector<Argument>& own);

int RunConversion(const ConversionArguments& arguments, const Context& context);

}  // namespace shardkeep
