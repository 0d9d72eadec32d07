// A subcommand, described as data. Only main.cc knows the library that parses the command line.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ckpt/base/advice.h"
#include "ckpt/context.h"

namespace shardkeep {

inline constexpr int kExitSuccess = 0;
inline constexpr int kExitNo = 1;  // verify found damage, or diff a difference.
inline constexpr int kExitError = 2;

struct Argument {
  std::string name;        // "PATH" or "--flag".
  std::string value_name;  // For the help of an option that takes a value.
  std::string help;
  // Into what `Command::run` owns. A plain string must be given; the others may be.
  std::variant<bool*, int*, double*, std::string*, std::optional<std::string>*,
               std::optional<double>*, std::vector<std::string>*>
      target;
  std::string choices;  // What a shell offers for the value, with spaces between.
};

struct Command {
  std::string name;
  std::string summary;
  std::string examples;
  std::vector<Argument> arguments;
  bool is_collective = false;  // Under mpirun, the ranks share the work.
  bool handles_signals = false;
  std::string memory_advice;
  // The command's own words for a remedy. Where it is not set or returns nothing, flags are used.
  Wording wording;
  std::function<int(const Context&)> run;
};

Command InspectCommand();
Command VerifyCommand();
Command DiffCommand();
Command ConvertCommand();
Command ReshardCommand();
Command ListCommand();
Command PruneCommand();
Command ViewCommand();
Command TrainCommand();
Command EvalCommand();
// Describes `commands` as they are when it runs, and `common` as options of each.
Command CompletionCommand(const std::vector<Command>& commands,
                          const std::vector<Argument>& common);

}  // namespace shardkeep
