// The state that the stand-ins for CUDA's libraries share. One lock guards it, and is held while
// queued work runs.
#pragma once

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "tests/cuda/emulator/control.h"

namespace shardkeep::emulator {

// With only one, even small tests have more work than one grid.
inline constexpr int kMultiprocessors = 1;
inline constexpr int kPinned = -1;  // The value of Allocation::where for pinned host memory.

struct Stream {
  // A piece of queued work. It returns false if it cannot run yet, as when another rank has not
  // come.
  using Task = std::function<bool()>;

  int device = 0;
  std::deque<Task> tasks;
  int64_t done = 0;
  bool is_running = false;
  bool has_nccl = false;
  bool has_other_work = false;

  int64_t end() const { return done + std::ssize(tasks); }
};

struct Place {
  std::shared_ptr<Stream> stream;
  int64_t tasks = 0;
};

struct Allocation {
  int64_t size_bytes = 0;
  int where = 0;
};

struct Machine {
  std::mutex mutex;
  std::condition_variable changed;
  Settings settings;
  std::map<const std::byte*, Allocation> allocations;
  std::map<cudaStream_t, std::shared_ptr<Stream>> streams;
  std::map<int, std::shared_ptr<Stream>> default_streams;
  std::vector<std::string> violations;
  std::vector<std::string> waits;
  int64_t bytes_to_host = 0;
  std::map<int, int64_t> nccl_calls;  // The count for each device.
  int nccl_communicators = 0;
};

Machine& TheMachine();
Counts& ThreadCounts();
int& CurrentDevice();

using Lock = std::unique_lock<std::mutex>;
inline Lock LockMachine() { return Lock(TheMachine().mutex); }

// The caller of any function below must hold the lock of LockMachine.

// Records `what` as a violation unless `holds` is true, and returns `holds`.
bool Require(bool holds, const char* what);

bool IsAllocated(const void* data, int64_t size_bytes, int where);

// Returns the stream for `handle`. Unless that is a stream of the current device, it records a
// violation and returns null.
std::shared_ptr<Stream> FindStream(cudaStream_t handle);

void Enqueue(Stream& stream, Stream::Task task);
// `work` is a kernel, a copy or a fill.
void EnqueueWork(Stream& stream, std::function<void()> work);

// Advance runs the stream's tasks before `place`, and returns false if one cannot run yet. Wait
// sleeps until all have run.
bool Advance(const Place& place);
void Wait(Lock& lock, const Place& place);
void WaitForDevice(Lock& lock, int device);

}  // namespace shardkeep::emulator
