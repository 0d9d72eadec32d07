// Turns signals such as SIGTERM into a request to save and stop.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <cstdint>
#include <vector>

namespace shardkeep {

// While a StopSignals lives, its signals ask the process to stop instead of ending it. A handler
// that the program has for one of them still runs, and is restored afterwards. If SIGINT is among
// them, a second one ends the process at once; other signals may come twice, from a scheduler and a
// launcher. Each object serves one thread at a time, which need not be the main one.
//
// Launchers signal a rank's children too. For as long as the rank listens, a forked child therefore
// ignores these signals unless the rank itself sends them.
class StopSignals {
 public:
  // `announce` is called in the handler at the first signal, so it must be async-signal-safe.
  explicit StopSignals(std::vector<int> signals = {SIGTERM, SIGUSR1},
                       void (*announce)(int signal) = nullptr);
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  // Raises a caught signal again if it would have ended the process without this object, unless
  // Received has returned true or MarkHandled was called.
  ~StopSignals();

  // Returns whether one of the signals has come. It also catches a signal again for which the
  // program has since set a handler of its own.
  bool Received();

  // Counts the signals as handled, as when the job stops because another rank has received one.
  void MarkHandled() { is_handled_ = true; }

  // ExpectChildren and ShieldChild serve a forked child that sets handlers of its own, as a worker
  // of torch's data loader does. The parent calls ExpectChildren before the fork, and need not
  // listen yet. The child calls ShieldChild once it has set its handlers.
  static void ExpectChildren();
  static void ShieldChild();

 private:
  bool HasCome(size_t index) const;

  std::vector<int> signals_;
  std::vector<uint32_t> counts_at_start_;
  pid_t process_;
  bool is_handled_ = false;
};

}  // namespace shardkeep
