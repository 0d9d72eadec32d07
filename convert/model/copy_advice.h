// Advises a user who reads values that differed between the ranks that saved them.
#pragma once

#include <span>
#include <string>

#include "ckpt/native/chosen_copies.h"

namespace shardkeep {

// Returns the advice for a reader to whom `source`, a ChosenCopies, refuses `names`. It offers
// `take_first` only if none of them is optimizer state. Use it as CopyChoice::advice.
CopyChoice::Advice CopyAdvice(const Source& source, std::span<const std::string> names);

}  // namespace shardkeep
