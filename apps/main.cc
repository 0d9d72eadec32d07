// The entry point of the `shardkeep` command, which parses the command line and runs a subcommand.
#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <fmt/core.h>

#include "apps/command.h"
#include "apps/command_runner.h"
#include "convert/formats/table.h"

namespace shardkeep {
namespace {

constexpr const char* kFooter = R"(Examples:
  shardkeep inspect gpt2/
  shardkeep reshard gpt2/ cut/ --layout tp=2,pp=2
  shardkeep verify cut/
  shardkeep convert cut/ exported/ --to hf
  shardkeep diff gpt2/ exported/
  shardkeep prune run/ --keep 3
  shardkeep train fine-tune.toml

A checkpoint is Shardkeep's own, a run directory, or in one of these formats:
{}.
'shardkeep COMMAND --help' says more.

Exit status: 0 success; 1 damage or a difference was found; 2 any other failure.)";

std::string Footer() {
  std::vector<std::string> titles;
  for (const FormatDriver* driver : Drivers()) {
    if (!driver->traits().is_native) titles.emplace_back(driver->traits().title);
  }
  return fmt::format(kFooter, Alternatives(titles));
}

void AddArgument(CLI::App& app, const Argument& argument) {
  const auto add = [&]<typename T>(T* target) {
    if constexpr (std::is_same_v<T, bool>) {
      app.add_flag(argument.name, *target, argument.help);
    } else if constexpr (std::is_same_v<T, std::optional<std::string>>) {
      // CLI11 would take an empty string for no value at all.
      app.add_option_function<std::string>(
             argument.name, [target](const std::string& value) { *target = value; }, argument.help)
          ->type_name(argument.value_name);
    } else {
      CLI::Option* option = app.add_option(argument.name, *target, argument.help);
      option->type_name(argument.value_name)->allow_extra_args(false);
      option->required(std::is_same_v<T, std::string>);
    }
  };
  std::visit(add, argument.target);
}

std::vector<Argument> CommonArguments(CommonOptions& options) {
  return {
      {"--threads", "N",
       "Threads for reading and writing (default: 4 to 8), and for a model (default: all cores)",
       &options.threads},
      {"--timeout", "SECONDS",
       "Longest wait for other ranks (default: up to 30 minutes to join, then no limit)",
       &options.timeout_seconds}};
}

void AddCommonArguments(CLI::App& app, const std::vector<Argument>& common) {
  for (const Argument& argument : common) AddArgument(app, argument);
  app.get_option("--threads")->check(CLI::Range(1, 64).description(""));
  app.get_option("--timeout")
      ->check(CLI::Range(0.001, 1e9).description(""))
      // NaN is neither below that range nor above it.
      ->check([](const std::string& text) {
        return std::isnan(std::strtod(text.c_str(), nullptr)) ? "not a number" : "";
      });
}

// The usual soft limit of 1024 exists for select(), which this program does not use.
void RaiseDescriptorLimit() {
  constexpr rlim_t kEnough = 8192;
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= kEnough) return;
  limit.rlim_cur = std::min(limit.rlim_max, kEnough);
  setrlimit(RLIMIT_NOFILE, &limit);
}

int Main(int argc, char** argv) {
  RaiseDescriptorLimit();
  std::vector<Command> commands = {InspectCommand(), VerifyCommand(),  DiffCommand(),
                                   ConvertCommand(), ReshardCommand(), ListCommand(),
                                   PruneCommand(),   ViewCommand()};
#ifdef SHARDKEEP_WITH_TRAINER
  commands.insert(commands.end(), {TrainCommand(), EvalCommand()});
#endif
  CommonOptions options;
  const std::vector<Argument> common = CommonArguments(options);
  commands.push_back(CompletionCommand(commands, common));
  CLI::App app("Shardkeep saves, reshards, converts and verifies training checkpoints.\n",
               "shardkeep");
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.set_version_flag("--version", "shardkeep " SHARDKEEP_VERSION, "Print the version and exit");
  app.footer(Footer());
  app.require_subcommand(0, 1);
  AddCommonArguments(app, common);
  for (const Command& command : commands) {
    CLI::App& sub = *app.add_subcommand(command.name, command.summary)->group("Commands");
    sub.footer("Examples:\n" + command.examples);
    for (const Argument& argument : command.arguments) AddArgument(sub, argument);
    AddCommonArguments(sub, common);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    if (chosen.empty() && argc > 1 && argv[1][0] != '-') {
      const std::string name = argv[1];
      if (name == "train" || name == "eval") {
        return ReportError(
            "this build has no trainer. Build it again with oneDNN and "
            "SentencePiece installed; docs/building.md says how.");
      }
      return ReportError("there is no command '" + name +
                         "'. Run 'shardkeep --help' for the list.");
    }
    return ReportError(std::string(error.what()) + ". Run 'shardkeep " +
                       (chosen.empty() ? "" : chosen[0]->get_name() + " ") +
                       "--help' for the usage.");
  }
  for (const Command& command : commands) {
    if (!app.got_subcommand(command.name)) continue;
    // Advice may name the options that all commands share too.
    Command chosen = command;
    chosen.arguments.insert(chosen.arguments.end(), common.begin(), common.end());
    return Run(chosen, options);
  }
  std::fputs(app.help().c_str(), stderr);
  return kExitError;
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) {
  try {
    return shardkeep::Main(argc, argv);
  } catch (const std::exception& error) {
    return shardkeep::ReportError(error.what());
  }
}
