#include "ckpt/run/stop_signals.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <mutex>
#include <new>
#include <utility>

namespace shardkeep {
namespace {

struct CaughtSignal {
  struct sigaction earlier = {};
  std::atomic<int> listeners = 0;
  std::atomic<uint32_t> count = 0;
  std::atomic<bool> is_in_earlier_handler = false;
};

// The mutex guards what is not atomic. The handler reads `earlier`, which is set before the handler
// is installed.
std::mutex stop_mutex;
std::array<CaughtSignal, NSIG> caught_signals;
// The process that listens. In a forked child, this is still the parent's id.
std::atomic<pid_t> stop_process = 0;
// Points into memory that forked children share. The value there is `stop_process` while that
// process listens, and 0 otherwise.
std::atomic<std::atomic<pid_t>*> shared_listener = nullptr;
std::atomic<void (*)(int)> stop_announcer = nullptr;

bool IsHandlerFunction(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void CallEarlierHandler(int number, siginfo_t* info, void* context) {
  CaughtSignal& caught = caught_signals[number];
  // The earlier handler may itself pass the signal on to the one that it found, which may be ours.
  if (!IsHandlerFunction(caught.earlier) || caught.is_in_earlier_handler.exchange(true)) return;
  if ((caught.earlier.sa_flags & SA_SIGINFO) != 0) {
    caught.earlier.sa_sigaction(number, info, context);
  } else {
    caught.earlier.sa_handler(number);
  }
  caught.is_in_earlier_handler = false;
}

bool IsLeftToParent(const siginfo_t* info) {
  const std::atomic<pid_t>* listener = shared_listener;
  const pid_t parent = getppid();
  return listener != nullptr && *listener == parent && info != nullptr && info->si_pid != parent;
}

void OnStopSignal(int number, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  CaughtSignal& caught = caught_signals[number];
  if (getpid() == stop_process && caught.listeners > 0) {
    ++caught.count;
    if (const auto announce = stop_announcer.exchange(nullptr)) announce(number);
    CallEarlierHandler(number, info, context);
  } else if (!IsLeftToParent(info)) {
    CallEarlierHandler(number, info, context);
    if (caught.earlier.sa_handler == SIG_DFL) {
      sigaction(number, &caught.earlier, nullptr);
      raise(number);
    }
  }
  errno = saved_errno;
}

bool IsCaught(int number) {
  struct sigaction current = {};
  sigaction(number, nullptr, &current);
  return current.sa_sigaction == OnStopSignal;
}

void CatchSignal(int number) {
  if (IsCaught(number)) return;
  struct sigaction& earlier = caught_signals[number].earlier;
  sigaction(number, nullptr, &earlier);
  // Python's handlers run only once a blocking call has been interrupted.
  const int restart = IsHandlerFunction(earlier) ? earlier.sa_flags & SA_RESTART : SA_RESTART;
  struct sigaction action = {};
  action.sa_sigaction = OnStopSignal;
  action.sa_flags =
      static_cast<int>(SA_SIGINFO | SA_ONSTACK | restart | (number == SIGINT ? SA_RESETHAND : 0));
  sigaction(number, &action, nullptr);
}

// Starts afresh in a process that has not listened yet, or that has its parent's records.
void TakeOverProcess() {
  if (stop_process == getpid()) return;
  void* page = mmap(nullptr, sizeof(std::atomic<pid_t>), PROT_READ | PROT_WRITE,
                    MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();
  for (CaughtSignal& caught : caught_signals) caught.listeners = 0;
  shared_listener = new (page) std::atomic<pid_t>(0);
  stop_process = getpid();
}

void TellChildren() {
  const auto has_listeners = [](const CaughtSignal& caught) { return caught.listeners > 0; };
  *shared_listener = std::ranges::any_of(caught_signals, has_listeners) ? getpid() : 0;
}

}  // namespace

StopSignals::StopSignals(std::vector<int> signals, void (*announce)(int))
    : signals_(std::move(signals)), counts_at_start_(signals_.size()), process_(getpid()) {
  const std::lock_guard lock(stop_mutex);
  TakeOverProcess();
  if (announce != nullptr) stop_announcer = announce;
  for (size_t i = 0; i < signals_.size(); ++i) {
    CaughtSignal& caught = caught_signals.at(signals_[i]);
    counts_at_start_[i] = caught.count;
    ++caught.listeners;
    CatchSignal(signals_[i]);
  }
  TellChildren();
}

StopSignals::~StopSignals() {
  if (process_ != getpid()) return;
  const std::lock_guard lock(stop_mutex);
  for (size_t i = 0; i < signals_.size(); ++i) {
    CaughtSignal& caught = caught_signals[signals_[i]];
    if (--caught.listeners > 0 || !IsCaught(signals_[i])) continue;
    sigaction(signals_[i], &caught.earlier, nullptr);
    if (!is_handled_ && HasCome(i) && caught.earlier.sa_handler == SIG_DFL) {
      kill(process_, signals_[i]);
    }
  }
  TellChildren();
}

bool StopSignals::HasCome(size_t index) const {
  return caught_signals[signals_[index]].count != counts_at_start_[index];
}

bool StopSignals::Received() {
  const std::lock_guard lock(stop_mutex);
  bool has_any_come = false;
  for (size_t i = 0; i < signals_.size(); ++i) {
    has_any_come = has_any_come || HasCome(i);
    if (signals_[i] != SIGINT) CatchSignal(signals_[i]);
  }
  is_handled_ = is_handled_ || has_any_come;
  return has_any_come;
}

void StopSignals::ExpectChildren() {
  const std::lock_guard lock(stop_mutex);
  TakeOverProcess();
}

// This function takes no lock, because a thread of the parent may have held it at the fork.
void StopSignals::ShieldChild() {
  for (const int number : {SIGTERM, SIGUSR1}) CatchSignal(number);
}

}  // namespace shardkeep
