// The scripts that complete a command line, made from the commands' own descriptions.
#include <cstdio>
#include <memory>

#include <fmt/core.h>

#include "apps/command.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

bool IsOption(const Argument& argument) { return argument.name.starts_with('-'); }

bool TakesValue(const Argument& argument) {
  return !std::holds_alternative<bool*>(argument.target);
}

bool TakesPath(const Argument& argument) {
  return argument.choices.empty() && (!IsOption(argument) || argument.value_name == "FILE");
}

// The template of the script for bash. Where it has no choices to offer, bash falls back to the
// names of files.
constexpr const char* kBash = R"(# bash completion for shardkeep
_shardkeep() {{
  local word=$2 previous=$3 command= options choices= each
  # Bash splits --to=hf at the '='.
  if [[ $previous == = ]]; then previous=${{COMP_WORDS[COMP_CWORD - 2]}}; fi
  for each in "${{COMP_WORDS[@]:1:COMP_CWORD-1}}"; do
    if [[ " {names} " == *" $each "* ]]; then
      command=$each
      break
    fi
  done
  case $command in
{commands}  esac
  case "$command $previous" in
{values}    *) if [[ $word == -* ]]; then choices=$options; fi ;;
  esac
  if [[ -n $choices ]]; then
    compopt +o default 2>/dev/null
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
  fi
}}
complete -o default -F _shardkeep shardkeep
)";

std::string BashScript(const std::vector<Command>& commands, const std::vector<Argument>& common) {
  std::string names;
  std::string cases;
  std::string values;
  const auto add_case = [&](const std::string& name, std::vector<Argument> arguments,
                            std::string options, std::string words) {
    arguments.insert(arguments.end(), common.begin(), common.end());
    for (const Argument& argument : arguments) {
      if (!IsOption(argument)) {
        words += argument.choices;
        continue;
      }
      options += " " + argument.name;
      if (!TakesValue(argument)) continue;
      // With a space as its only choice, bash offers nothing, not even files.
      values += fmt::format("    '{} {}') choices='{}' ;;\n", name, argument.name,
                            TakesPath(argument) ? "" : argument.choices + " ");
    }
    cases += fmt::format("    '{}') options='{}' choices='{}' ;;\n", name, options, words);
  };
  for (const Command& command : commands) {
    names += (names.empty() ? "" : " ") + command.name;
    add_case(command.name, command.arguments, "--help", "");
  }
  add_case("", {}, "--help --version", names);
  return fmt::format(kBash, fmt::arg("names", names), fmt::arg("commands", cases),
                     fmt::arg("values", values));
}

// The template of the script for zsh. It works both as a file in $fpath and when it is sourced.
constexpr const char* kZsh = R"(#compdef shardkeep
_shardkeep() {{
  local curcontext=$curcontext state line
  local -a common=(
    '--help[Print the usage]'{common}
  )
  local -a commands=({commands}
  )
  _arguments -C $common '--version[Print the version]' '1: :->command' '*:: :->arguments' && return
  if [[ $state == command ]]; then
    _describe command commands
    return
  fi
  case $words[1] in
{cases}  esac
}}
if [[ $funcstack[1] == _shardkeep ]]; then _shardkeep "$@"; else compdef _shardkeep shardkeep; fi
)";

// Escapes `text` for a description within single quotes, and within the brackets and colons of
// zsh's _arguments.
std::string ForZsh(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '[' || c == ']' || c == ':') escaped += '\\';
    escaped += c == '\'' ? "'\\''" : std::string(1, c);
  }
  return escaped;
}

std::string ZshSpecification(const Argument& argument) {
  const std::string action = TakesPath(argument)        ? "_files"
                             : argument.choices.empty() ? " "
                                                        : "(" + argument.choices + ")";
  if (!IsOption(argument)) return fmt::format("':{}:{}'", ForZsh(argument.help), action);
  if (!TakesValue(argument)) return fmt::format("'{}[{}]'", argument.name, ForZsh(argument.help));
  const bool repeats = std::holds_alternative<std::vector<std::string>*>(argument.target);
  return fmt::format("'{}{}=[{}]:{}:{}'", repeats ? "*" : "", argument.name, ForZsh(argument.help),
                     argument.value_name, action);
}

std::string ZshScript(const std::vector<Command>& commands, const std::vector<Argument>& common) {
  std::string shared;
  for (const Argument& argument : common) shared += "\n    " + ZshSpecification(argument);
  std::string summaries;
  std::string cases;
  for (const Command& command : commands) {
    summaries += fmt::format("\n    '{}:{}'", command.name, ForZsh(command.summary));
    cases += fmt::format("    {}) _arguments $common", command.name);
    for (const Argument& argument : command.arguments) {
      cases += " \\\n      " + ZshSpecification(argument);
    }
    cases += " ;;\n";
  }
  return fmt::format(kZsh, fmt::arg("common", shared), fmt::arg("commands", summaries),
                     fmt::arg("cases", cases));
}

}  // namespace

Command CompletionCommand(const std::vector<Command>& commands,
                          const std::vector<Argument>& common) {
  const auto shell = std::make_shared<std::string>();
  return {.name = "completion",
          .summary = "Print a script that completes commands and options in a shell",
          .examples =
              "  source <(shardkeep completion bash)\n"
              "  shardkeep completion zsh > ~/.zfunc/_shardkeep",
          .arguments = {{"SHELL", "", "bash or zsh", shell.get(), "bash zsh"}},
          .run = [shell, &commands, &common](const Context&) {
            if (*shell != "bash" && *shell != "zsh") {
              Fail(ErrorKind::kInvalidArgument,
                   "there is no completion for the shell {}. Choose bash or zsh.", Quoted(*shell));
            }
            const auto script = *shell == "bash" ? BashScript : ZshScript;
            std::fputs(script(commands, common).c_str(), stdout);
            return kExitSuccess;
          }};
}

}  // namespace shardkeep
