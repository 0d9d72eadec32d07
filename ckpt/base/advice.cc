#include "ckpt/base/advice.h"

#include <vector>

#include <fmt/format.h>

#include "ckpt/base/text.h"

namespace shardkeep {

std::string WithAdvice(std::string_view message, std::span<const Remedy> remedies,
                       const Wording& wording) {
  std::string text(message);
  for (const Remedy& remedy : remedies) {
    const std::optional<std::string> action = wording(remedy);
    if (!action) continue;
    text += fmt::format("{} {}, {}.", text.ends_with('.') ? "" : ".", remedy.purpose, *action);
  }
  return text;
}

std::string NoteText(const Note& note, const Wording& wording) {
  return (note.level == NoteLevel::kWarning ? "warning: " : "") +
         WithAdvice(note.message, note.remedies, wording);
}

std::string LibraryWording(const Remedy& remedy) {
  std::vector<std::string> actions;
  for (const OptionChange& change : remedy.changes) {
    std::vector<std::string> values;
    values.reserve(change.values.size());
    for (const std::string& value : change.values) values.push_back(Quoted(value));
    actions.push_back(fmt::format("{} the option `{}`{}{}", change.is_set ? "set" : "clear",
                                  OptionName(change.option), values.empty() ? "" : " to ",
                                  fmt::join(values, ", ")));
  }
  return fmt::format("{}{}", remedy.needs_conversion ? "call Convert on it first, and " : "",
                     fmt::join(actions, " and "));
}

}  // namespace shardkeep
