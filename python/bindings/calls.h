// Carries calls between Python and the engine, and takes care of the GIL, signals and exceptions.
#pragma once

#include <cstdint>
#include <functional>

#include "ckpt/base/error.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

// Runs `work` without the GIL. If Python raised an exception that is not Shardkeep's during it,
// such as KeyboardInterrupt, this throws that exception in place of the engine's.
void Released(const std::function<void()>& work);

// The next five functions are for the engine's callbacks. They may be called on any thread, and
// without the GIL.

// Runs `call` with the GIL. If it raises one of the package's exceptions, this throws the Error of
// the same kind, with its remedies. Any other exception becomes an Error of the kind `otherwise`,
// so that the engine cleans up and tells the other ranks.
void CallPython(ErrorKind otherwise, const std::function<void()>& call);

// Runs `call` as CallPython does, but on a thread that runs no signal handlers, so that it does not
// meet KeyboardInterrupt. The caller must not hold the GIL.
void CallPythonUninterrupted(ErrorKind otherwise, const std::function<void()>& call);

// Lets Python's signal handlers run now and then, and passes `done_bytes` and `total_bytes` to the
// package's report of progress at the same times. Throws Error (kCancelled) if either raises. It
// does nothing on the engine's own threads, so Ctrl-C never stops a save in the background.
void CheckSignals(int64_t done_bytes, int64_t total_bytes);

// Lets Python's signal handlers run during a wait for other ranks, and throws Error (kCancelled) if
// one raises. An earlier exception does not count, since the ranks still have to clean up together.
// Released makes it the thread's InterruptCheck.
void CheckSignalsInWait();

// Passes `note`, with its level and remedies, to the package's logger. It never throws.
void LogNote(const Note& note);

// Makes an Error that leaves the module arrive in Python as the package's exception of its kind.
void RegisterErrors();

}  // namespace shardkeep::python
