#include "apps/command_runner.h"

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#include "apps/progress_bar.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/out_of_memory.h"
#include "ckpt/base/text.h"
#include "ckpt/dist/launcher.h"
#include "ckpt/dist/world.h"

namespace shardkeep {
namespace {

std::atomic<int> stop_signal = 0;

// The first signal stops the work at the next report of progress, so that what it has written is
// removed. A second one ends the process at once, which is safe too.
void StopGentlyOnSignals() {
  for (const int number : {SIGINT, SIGTERM}) {
    struct sigaction action = {};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;
    action.sa_handler = [](int received) { stop_signal = received; };
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
    sigaction(number, &action, nullptr);
  }
}

void PrintNote(std::string_view message) {
  ClearProgressBar();
  std::fputs(fmt::format("shardkeep: {}\n", Printable(message)).c_str(), stderr);
}

Timeout TimeoutOf(const CommonOptions& options) {
  return Timeout(static_cast<int64_t>(options.timeout_seconds * 1000));
}

// By default the work may take any time, but a rank that never starts should not be awaited as
// long.
Timeout JoinTimeoutOf(const CommonOptions& options) {
  return TimeoutOf(options) == TimeoutOf({}) ? kDefaultJoinTimeout : TimeoutOf(options);
}

// A command that one rank of a training script runs would otherwise just seem to hang.
std::unique_ptr<Communicator> JoinAudibly(Timeout timeout) {
  const Launch launch = DiscoverLaunch(ProcessEnvironment());
  if (launch.rank != 0 || launch.world_size <= 1) return JoinWorld(timeout);
  const std::jthread herald([&](const std::stop_token& joined) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, joined, std::chrono::seconds(5),
                                           [] { return false; });
    if (joined.stop_requested()) return;
    PrintNote(
        fmt::format("waiting for all {} ranks of the job to run this command. To run it in one "
                    "process, set SHARDKEEP_ALONE=1.",
                    launch.world_size));
  });
  return JoinWorld(timeout);
}

// torchrun kills all ranks when the first one fails, so none may leave before rank 0 has spoken.
void LeaveTogether(Communicator& world, Timeout timeout) {
  try {
    world.Broadcast("", 0, timeout);
  } catch (const Error&) {
    return;  // The outcome is settled, and has been reported.
  }
}

std::string WithRank(const std::string& message, const Communicator* world) {
  if (world == nullptr || message.starts_with("rank ")) return message;
  return fmt::format("rank {}: {}", world->rank(), message);
}

int RunInContext(const Command& command, const CommonOptions& options, Communicator* world) {
  const bool speaks = world == nullptr || world->rank() == 0;
  ProgressBar bar(command.name, speaks);
  const Context context{.communicator = world,
                        .threads = options.threads,
                        .timeout = TimeoutOf(options),
                        .progress =
                            [&](int64_t done_bytes, int64_t total_bytes) {
                              if (stop_signal != 0)
                                Fail(ErrorKind::kCancelled, "interrupted; nothing was changed.");
                              bar.Update(done_bytes, total_bytes);
                            },
                        .on_note = PrintNote};
  try {
    const int status = command.run(context);
    ClearProgressBar();
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      return ReportError("cannot write to standard output.");
    }
    return status;
  } catch (const Error& error) {
    // All ranks get the same error, except that each times out alone, and has a GPU of its own.
    if (error.kind() != ErrorKind::kDevice) {
      return speaks || error.kind() == ErrorKind::kTimeout ? ReportError(error.what()) : kExitError;
    }
    ReportError(WithRank(error.what(), world));
  } catch (const OutOfMemory& error) {
    ReportError(WithRank(fmt::format("{} {}", error.what(), command.memory_advice), world));
  } catch (const std::bad_alloc&) {
    ReportError("out of memory. " + command.memory_advice);
  } catch (const std::exception& error) {
    ReportError(fmt::format("internal error: {}. Please report this.", error.what()));
  }
  // The other ranks know nothing of this, so an orderly end of MPI would wait for ever.
  std::_Exit(kExitError);
}

}  // namespace

int Run(const Command& command, const CommonOptions& options) {
  std::signal(SIGXFSZ, SIG_IGN);  // Then 'ulimit -f' is an error like a full disk.
  const std::unique_ptr<Communicator> world =
      command.is_collective ? JoinAudibly(JoinTimeoutOf(options)) : nullptr;
  if (!world && !command.handles_signals) StopGentlyOnSignals();
  const int status = RunInContext(command, options, world.get());
  if (world) LeaveTogether(*world, TimeoutOf(options));
  if (stop_signal != 0) std::raise(stop_signal);  // So that a calling script stops too.
  return status;
}

int ReportError(std::string_view message) {
  PrintNote(fmt::format("error: {}", message));
  return kExitError;
}

}  // namespace shardkeep
