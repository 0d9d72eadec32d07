// Turns remedies into sentences, in the words of the front end that the user has called.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "ckpt/base/error.h"

namespace shardkeep {

// Returns what the user has to do for a remedy, such as "add --overwrite", or nothing if the front
// end does not offer one of its options.
using Wording = std::function<std::optional<std::string>(const Remedy&)>;

// Returns `message`, followed by a sentence for each of the `remedies` that `wording` can express.
// The result starts with `message` unchanged.
std::string WithAdvice(std::string_view message, std::span<const Remedy> remedies,
                       const Wording& wording);

// Returns the whole text of `note`. That of a warning starts with "warning: ".
std::string NoteText(const Note& note, const Wording& wording);

// Returns the wording of `remedy` for C++ callers, such as "set the option `overwrite`".
std::string LibraryWording(const Remedy& remedy);

}  // namespace shardkeep
