#include "ckpt/native/exit_wait.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <fmt/core.h>

namespace shardkeep {
namespace {

std::atomic<bool> waits_at_exit = true;
// Whether the thread's ThreadSaves has been destroyed. The destructor of a static object may still
// save after that.
thread_local bool is_thread_ending = false;

// A save is dropped from here once its Saver and its handles have let go of it.
struct StartedSaves {
  // The process that started the saves. A forked child has none of their threads.
  pid_t process = getpid();
  std::vector<std::weak_ptr<SaveOutcome>> saves;
};

void FinishSaves(int status, void* argument) {
  const std::unique_ptr<StartedSaves> started(static_cast<StartedSaves*>(argument));
  if (status != EXIT_SUCCESS || started->process != getpid()) return;
  bool has_failed = false;
  for (const std::weak_ptr<SaveOutcome>& each : started->saves) {
    const std::shared_ptr<SaveOutcome> save = each.lock();
    if (!save) continue;
    const std::optional<Error>& error = save->AwaitEnd();
    if (!error || !save->Collect()) continue;
    const std::string line = fmt::format("shardkeep: the asynchronous save to {} failed: {}\n",
                                         save->path(), error->what());
    std::fputs(line.c_str(), stderr);
    has_failed = true;
  }
  if (!has_failed) return;
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

// std::exit destroys the thread's variables first, and then runs the handlers from the newest to
// the oldest. So a handler that is registered here runs before static objects are torn down.
struct ThreadSaves {
  ThreadSaves() = default;
  ThreadSaves(const ThreadSaves&) = delete;
  ThreadSaves& operator=(const ThreadSaves&) = delete;
  ~ThreadSaves() {
    is_thread_ending = true;
    DropSettled();
    if (!started->saves.empty()) on_exit(FinishSaves, started.release());
  }

  void DropSettled() const {
    std::erase_if(started->saves, [](const auto& save) { return save.expired(); });
  }

  std::unique_ptr<StartedSaves> started = std::make_unique<StartedSaves>();
};

}  // namespace

void WaitAtExit(const std::shared_ptr<SaveOutcome>& save) {
  if (!waits_at_exit || is_thread_ending) return;
  thread_local ThreadSaves mine;
  if (mine.started->process != getpid()) *mine.started = {};
  mine.DropSettled();
  mine.started->saves.push_back(save);
}

void NeverWaitAtExit() { waits_at_exit = false; }

}  // namespace shardkeep
