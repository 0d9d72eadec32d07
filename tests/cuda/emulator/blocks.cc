#include "tests/cuda/emulator/blocks.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>

#include "tests/cuda/emulator/machine.h"
#include "tests/cuda/emulator/waits.h"

uint3 threadIdx;
uint3 blockIdx;
uint3 blockDim;
uint3 gridDim;

namespace shardkeep::emulator {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;

// These values say why a thread has stopped. At a barrier, the value is the barrier's number, which
// is not negative.
constexpr int kSharing = -1;
constexpr int kEnded = -2;

struct SharedCopy {
  void* to;
  const void* from;
  int size_bytes;
};

struct Thread {
  boost::context::fiber self;
  boost::context::fiber scheduler;
  int state = kEnded;
  std::vector<SharedCopy> copies;
};

struct Processor {
  std::array<Thread, kMostThreads> threads;
  const std::function<void()>* body = nullptr;
  std::span<std::byte> memory;
  // Lanes write to one of these arrays while other lanes may still read the second.
  std::array<std::array<LaneValue, kWarpSize>, 2> values = {};
  unsigned round = 0;
};

// Returns the processor. It is never destroyed, because that would unwind the fibers with an
// exception.
Processor& TheProcessor() {
  static auto* const processor = new Processor;
  return *processor;
}

void Stop(int state) {
  Thread& thread = TheProcessor().threads[threadIdx.x];
  thread.state = state;
  thread.scheduler = std::move(thread.scheduler).resume();
}

void Resume(unsigned index) {
  Thread& thread = TheProcessor().threads[index];
  if (!thread.self) {
    thread.self = {std::allocator_arg, boost::context::protected_fixedsize_stack(kStackBytes),
                   [&thread](boost::context::fiber&& scheduler) -> boost::context::fiber {
                     thread.scheduler = std::move(scheduler);
                     while (true) {
                       (*TheProcessor().body)();
                       thread.copies.clear();
                       Stop(kEnded);
                     }
                   }};
  }
  threadIdx.x = index;
  thread.self = std::move(thread.self).resume();
}

unsigned InOrder(unsigned i, unsigned count) {
  return TheMachine().settings.is_reversed ? count - 1 - i : i;
}

int CommonState(unsigned first, unsigned count, const char* otherwise) {
  const auto threads = std::span(TheProcessor().threads).subspan(first, count);
  const int state = threads[0].state;
  if (std::ranges::any_of(threads, [&](const Thread& each) { return each.state != state; })) {
    Trap(otherwise);
  }
  return state;
}

void RunWarp(unsigned first) {
  const unsigned lanes = std::min(kWarpSize, blockDim.x - first);
  while (true) {
    ++TheProcessor().round;
    for (unsigned i = 0; i < lanes; ++i) Resume(first + InOrder(i, lanes));
    if (CommonState(first, lanes, "the lanes of a warp have parted ways") != kSharing) return;
    if (lanes < kWarpSize) Trap("a warp's operation needs 32 lanes");
  }
}

void RunBlock() {
  const unsigned warps = (blockDim.x + kWarpSize - 1) / kWarpSize;
  do {
    for (unsigned i = 0; i < warps; ++i) RunWarp(InOrder(i, warps) * kWarpSize);
  } while (CommonState(0, blockDim.x, "the threads of a block are not at one barrier") != kEnded);
}

void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& body) {
  std::vector<std::byte> memory(config.dynamicSmemBytes);
  TheProcessor().body = &body;
  TheProcessor().memory = memory;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx.x = InOrder(i, gridDim.x);
    if (!memory.empty()) std::memset(memory.data(), 0xff, memory.size());
    RunBlock();
  }
}

}  // namespace

cudaError_t QueueKernel(const cudaLaunchConfig_t& config, std::function<void()> thread) {
  const Lock lock = LockMachine();
  ++ThreadCounts().kernels;
  const std::shared_ptr<Stream> stream = FindStream(config.stream);
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (!stream ||
      !Require(grid.x > 0 && block.x > 0 && block.x <= kMostThreads &&
                   grid.y * grid.z * block.y * block.z == 1 &&
                   std::cmp_less_equal(config.dynamicSmemBytes, TheMachine().settings.shared_bytes),
               "a launch is within the limits, and has one dimension")) {
    return cudaErrorInvalidConfiguration;
  }
  EnqueueWork(*stream, [config, thread = std::move(thread)] { RunGrid(config, thread); });
  return cudaSuccess;
}

void Trap(const char* what) {
  std::fprintf(stderr, "emulator: in block %u, %s\n", blockIdx.x, what);
  std::abort();
}

void* BlockMemory() { return TheProcessor().memory.data(); }

bool IsInBlockMemory(const void* data, int64_t size_bytes) {
  const std::span<std::byte> memory = TheProcessor().memory;
  const int64_t offset =
      reinterpret_cast<intptr_t>(data) - reinterpret_cast<intptr_t>(memory.data());
  return offset >= 0 && offset + size_bytes <= std::ssize(memory) && offset % size_bytes == 0;
}

void Barrier(int wait) {
  if (!IsSkipped(wait)) Stop(wait);
}

void StartCopy(void* shared, const void* global, int size_bytes) {
  if (!IsInBlockMemory(shared, size_bytes) ||
      reinterpret_cast<uintptr_t>(global) % size_bytes != 0) {
    Trap("a copy to shared memory is not aligned, or not inside it");
  }
  std::memset(shared, 0xff, size_bytes);  // The copy may land at any time.
  TheProcessor().threads[threadIdx.x].copies.push_back({shared, global, size_bytes});
}

void AwaitCopies(int wait) {
  auto& copies = TheProcessor().threads[threadIdx.x].copies;
  if (IsSkipped(wait)) return;
  for (const auto& [to, from, size_bytes] : copies) {
    from != nullptr ? std::memcpy(to, from, size_bytes) : std::memset(to, 0, size_bytes);
  }
  copies.clear();
}

const LaneValue* ShareWithWarp(const LaneValue& mine) {
  auto& values = TheProcessor().values[TheProcessor().round % 2];
  values[threadIdx.x % kWarpSize] = mine;
  Stop(kSharing);
  return values.data();
}

}  // namespace shardkeep::emulator
