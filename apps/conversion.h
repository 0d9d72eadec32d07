// The options and the work that the commands `convert` and `reshard` share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "apps/command.h"

namespace shardkeep {

// The arguments of a conversion, as the user typed them.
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

// Returns the arguments of a command that converts: SRC and DST, then the command's `own`, then the
// options that both commands have. Their values are stored in `into`.
std::vector<Argument> ConversionOptions(ConversionArguments& into,
                                        const std::vector<Argument>& own);

// Converts as `arguments` say, prints a summary, and returns the exit status.
int RunConversion(const ConversionArguments& arguments, const Context& context);

}  // namespace shardkeep
