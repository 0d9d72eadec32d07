#include "tests/cuda/emulator/machine.h"

#include <chrono>
#include <cstdio>
#include <utility>

#include "tests/cuda/emulator/waits.h"

namespace shardkeep::emulator {
namespace {

class MachineControl final : public Control {
 public:
  void Set(const Settings& settings) override {
    const Lock lock = LockMachine();
    TheMachine().settings = settings;
    TheMachine().changed.notify_all();
  }

  Counts TakeCounts() override {
    const Lock lock = LockMachine();
    ThreadCounts().nccl_calls = std::exchange(TheMachine().nccl_calls[CurrentDevice()], 0);
    return std::exchange(ThreadCounts(), {});
  }

  bool AwaitEndOfNccl() override {
    Lock lock = LockMachine();
    return TheMachine().changed.wait_for(lock, std::chrono::minutes(1),
                                         [] { return TheMachine().nccl_communicators == 0; });
  }

  int64_t TakeBytesToHost() override {
    const Lock lock = LockMachine();
    return std::exchange(TheMachine().bytes_to_host, 0);
  }

  std::vector<std::string> TakeViolations() override {
    const Lock lock = LockMachine();
    return std::exchange(TheMachine().violations, {});
  }

  std::vector<std::string> Waits() override { return TheMachine().waits; }
};

}  // namespace

Machine& TheMachine() {
  static auto* const machine = new Machine;
  return *machine;
}

Counts& ThreadCounts() {
  thread_local Counts counts;
  return counts;
}

int& CurrentDevice() {
  thread_local int device = 0;
  return device;
}

int RegisterWait(std::string_view file, int line) noexcept {
  std::vector<std::string>& waits = TheMachine().waits;
  waits.push_back(std::string(file.substr(file.rfind('/') + 1)) + ":" + std::to_string(line));
  return static_cast<int>(waits.size()) - 1;
}

bool IsSkipped(int wait) { return TheMachine().settings.skipped_wait == TheMachine().waits[wait]; }

bool Require(bool holds, const char* what) {
  if (holds) return true;
  std::fprintf(stderr, "emulator: expected that %s\n", what);
  TheMachine().violations.emplace_back(what);
  return false;
}

bool IsAllocated(const void* data, int64_t size_bytes, int where) {
  const auto* const begin = static_cast<const std::byte*>(data);
  const auto after = TheMachine().allocations.upper_bound(begin);
  if (after == TheMachine().allocations.begin()) return false;
  const auto& [start, allocation] = *std::prev(after);
  return allocation.where == where && begin - start + size_bytes <= allocation.size_bytes;
}

std::shared_ptr<Stream> FindStream(cudaStream_t handle) {
  Machine& machine = TheMachine();
  if (handle == nullptr) {
    std::shared_ptr<Stream>& stream = machine.default_streams[CurrentDevice()];
    if (!stream) stream = std::make_shared<Stream>(Stream{CurrentDevice()});
    return stream;
  }
  const auto found = machine.streams.find(handle);
  const bool is_usable = found != machine.streams.end() && found->second->device == CurrentDevice();
  return Require(is_usable, "a stream is one of the current device") ? found->second : nullptr;
}

void Enqueue(Stream& stream, Stream::Task task) {
  Require(!stream.has_nccl || !stream.has_other_work, "NCCL has its streams to itself");
  stream.tasks.push_back(std::move(task));
  TheMachine().changed.notify_all();
}

void EnqueueWork(Stream& stream, std::function<void()> work) {
  stream.has_other_work = true;
  Enqueue(stream, [work = std::move(work)] {
    work();
    return true;
  });
}

bool Advance(const Place& place) {
  Stream& stream = *place.stream;
  if (stream.done >= place.tasks) return true;
  if (std::exchange(stream.is_running, true)) return false;  // The stream waits for itself.
  while (stream.done < place.tasks && stream.tasks.front()()) {
    stream.tasks.pop_front();
    ++stream.done;
  }
  stream.is_running = false;
  return stream.done >= place.tasks;
}

void Wait(Lock& lock, const Place& place) {
  TheMachine().changed.wait(lock, [&] { return Advance(place); });
  TheMachine().changed.notify_all();
}

void WaitForDevice(Lock& lock, int device) {
  std::vector<Place> ends;
  const auto add = [&](const auto& streams) {
    for (const auto& [key, stream] : streams) {
      if (stream->device == device) ends.push_back({stream, stream->end()});
    }
  };
  add(TheMachine().streams);
  add(TheMachine().default_streams);
  for (const Place& end : ends) Wait(lock, end);
  ++ThreadCounts().waits;
  ++ThreadCounts().drains;
}

}  // namespace shardkeep::emulator

extern "C" [[gnu::visibility("default")]] shardkeep::emulator::Control* ShardkeepEmulatorControl() {
  static shardkeep::emulator::MachineControl control;
  return &control;
}
