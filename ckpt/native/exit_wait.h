// Waits for asynchronous saves at exit, since std::exit skips the destructors that would do so.
#pragma once

#include <memory>

#include "ckpt/native/save_outcome.h"

namespace shardkeep {

// If the calling thread ends the process with status 0 before anyone has collected the outcome of
// `save`, the process first waits for it. If it failed, the error is printed and the status becomes
// 1. With another status the process ends at once, since the other ranks may never join the save.
void WaitAtExit(const std::shared_ptr<SaveOutcome>& save);

// Makes WaitAtExit do nothing. It is for a host program whose saves cannot continue once it has
// begun to exit.
void NeverWaitAtExit();

}  // namespace shardkeep
