#pragma once

#include <string>

#include "ckpt/native/chosen_copies.h"

namespace shardkeep {

// Returns the advice for a reader that is refused values whose copies differ. It names `option`,
// the caller's spelling of `take_first`, only if none of those values is an optimizer's state.
decltype(CopyChoice::advice) CopyAdvice(std::string option);

}  // namespace shardkeep
