// Keeps signals away from the threads that move bytes between ranks.
#pragma once

#include <csignal>

namespace shardkeep {

// Blocks all signals in the calling thread while it lives. Threads that are started meanwhile
// inherit that for good. Gloo raises SIGPIPE when it writes to a rank that has gone, and other
// signals are for the program to handle.
class SignalShield {
 public:
  SignalShield() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  SignalShield(const SignalShield&) = delete;
  SignalShield& operator=(const SignalShield&) = delete;
  ~SignalShield() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_ = {};
};

}  // namespace shardkeep
