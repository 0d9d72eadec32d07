#pragma once

#include <csignal>

namespace shardkeep {

// This thread takes no signals while this lives, and threads that it starts meanwhile never do.
// Gloo raises SIGPIPE when it writes to a rank that has gone, and other signals are the program's
// own business.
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
