// Crossing between Python and the engine: the GIL, signals and exceptions.
#pragma once

#include <cstdint>
#include <functional>

#include "ckpt/base/error.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

// Runs `work` without the GIL. If Python raised an exception of its own under it, such as
// KeyboardInterrupt, that is what leaves here.
void Released(const std::function<void()>& work);

// The rest are for the engine's callbacks, on any thread and without the GIL.

// Runs `call` with the GIL. An exception of the package becomes the Error of its kind. Any other
// becomes one of kind `otherwise`, so that the engine cleans up and tells the other ranks.
void CallPython(ErrorKind otherwise, const std::function<void()>& call);

// Lets Python's signal handlers run now and then, and throws Error (kCancelled) if one raises. Does
// nothing on the engine's own threads, so Ctrl-C never stops a save in the background.
// At the same times it passes these figures on to the package's report of progress.
void CheckSignals(int64_t done_bytes, int64_t total_bytes);

// Logs through the package. Never throws.
void LogNote(const Note& note);

void RegisterErrors();

}  // namespace shardkeep::python
