#include "apps/flag_wording.h"

#include <algorithm>
#include <vector>

#include <fmt/format.h>

namespace shardkeep {
namespace {

std::string FlagOf(Option option) {
  switch (option) {
    case Option::kConfig:
      return "--config";
    case Option::kFormat:
      return "--to";
    case Option::kMaxMemory:
      return "--max-memory";
    case Option::kNaming:
      return "--names";
    case Option::kRules:
      return "--rules";
    default:
      std::string flag = fmt::format("--{}", OptionName(option));
      std::ranges::replace(flag, '_', '-');
      return flag;
  }
}

// Returns `word` as it must be typed into a shell, so that advice can be pasted.
std::string ForShell(std::string_view word) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./=,:@+";
  // Quotes also keep a final '.' or '=' apart from the full stop that may follow the word.
  if (!word.empty() && word.find_first_not_of(kPlain) == word.npos && !word.ends_with('.') &&
      !word.ends_with('='))
    return std::string(word);
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

std::string WithValues(const OptionChange& change) {
  const std::string flag = FlagOf(change.option);
  std::vector<std::string> words;
  words.reserve(change.values.size());
  for (const std::string& value : change.values) words.push_back(flag + " " + ForShell(value));
  return words.empty() ? flag : fmt::to_string(fmt::join(words, " "));
}

std::string ConversionWording(const Remedy& remedy) {
  std::vector<std::string> flags;
  std::string without;
  for (const OptionChange& change : remedy.changes) {
    if (change.is_set) {
      flags.push_back(WithValues(change));
    } else {
      without += " without " + FlagOf(change.option);
    }
  }
  return fmt::format("first run 'shardkeep convert'{}{}{}", flags.empty() ? "" : " with ",
                     fmt::join(flags, " and "), without);
}

}  // namespace

std::optional<std::string> FlagWording(const Remedy& remedy, std::span<const Argument> arguments) {
  if (remedy.needs_conversion) return ConversionWording(remedy);
  std::vector<std::string> actions;
  for (const OptionChange& change : remedy.changes) {
    const std::string flag = FlagOf(change.option);
    const auto argument = std::ranges::find(arguments, flag, &Argument::name);
    if (argument == arguments.end()) return std::nullopt;
    // A flag that takes one value may already have another, so the advice does not say "add".
    const bool is_repeatable = std::holds_alternative<std::vector<std::string>*>(argument->target);
    const bool is_added = argument->value_name.empty() || (is_repeatable && !change.values.empty());
    actions.push_back(change.is_set ? (is_added ? "add " : "use ") + WithValues(change)
                                    : "leave out " + flag);
  }
  return fmt::to_string(fmt::join(actions, " and "));
}

}  // namespace shardkeep
