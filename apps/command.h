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
inline constexpr int kExitNo = 1;  // `verify` found damage, or `diff` found a difference.
inline constexpr int kExitError = 2;

// One positional argument or option of a command.
struct Argument {
  std::string name;        // The name, such as "PATH" or "--flag".
  std::string value_name;  // What the help calls the value of an option, or empty for a switch.
  std::string help;
  // Where the parsed value is stored, which `Command::run` must keep alive. An argument whose
  // target is a plain string is required, and all others are optional.
  std::variant<bool*, int*, double*, std::string*, std::optional<std::string>*,
               std::optional<double>*, std::vector<std::string>*>
      target;
  std::string choices;  // The values that a shell's completion offers, with spaces between them.
};

struct Command {
  std::string name;
  std::string summary;
  std::string examples;
  std::vector<Argument> arguments;
  // If true, the ranks share the work when a launcher such as mpirun starts the command.
  bool is_collective = false;
  // If true, the command installs its own handlers for SIGINT and SIGTERM.
  bool handles_signals = false;
  // The sentence that follows an out-of-memory error. If it is empty, the error advises
  // --max-memory where the command has that flag.
  std::string memory_advice;
  // The command's own words for a remedy. If it is empty or returns nothing, FlagWording is used.
  Wording wording;
  // Does the command's work, and returns the exit status.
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
// Returns the command that prints a completion script for `commands`, each of which also takes the
// `common` options. Both are borrowed, and are read only when the command runs.
Command CompletionCommand(const std::vector<Command>& commands,
                          const std::vector<Argument>& common);

}  // namespace shardkeep
