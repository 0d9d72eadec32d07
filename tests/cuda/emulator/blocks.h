// Runs a kernel's blocks one at a time, with a fiber for each thread. A warp goes on until all its
// lanes are at a barrier, and only then does the next warp start.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <functional>

// NOLINTBEGIN(readability-identifier-naming)
extern uint3 threadIdx;
extern uint3 blockIdx;
extern uint3 blockDim;
extern uint3 gridDim;
// NOLINTEND(readability-identifier-naming)

namespace shardkeep::emulator {

cudaError_t QueueKernel(const cudaLaunchConfig_t& config, std::function<void()> thread);

// Ends the process, for something that would be undefined on a GPU. Only a kernel's threads call
// this function and those below.

[[noreturn]] void Trap(const char* what);

// Returns the block's shared memory. It has exactly the launch's size, and is filled with NaN at
// the start of each block.
void* BlockMemory();
bool IsInBlockMemory(const void* data, int64_t size_bytes);

void Barrier(int wait);

// Starts a copy to `shared`, which happens only when the thread calls AwaitCopies.
void StartCopy(void* shared, const void* global, int size_bytes);
void AwaitCopies(int wait);

// A value for ShareWithWarp. All 32 lanes give one, and each gets the values of all lanes, which
// are valid until its next call.
using LaneValue = std::array<uint64_t, 3>;
const LaneValue* ShareWithWarp(const LaneValue& mine);

}  // namespace shardkeep::emulator
