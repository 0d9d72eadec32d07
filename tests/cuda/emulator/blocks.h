// Runs a kernel's blocks one at a time, with a fiber for each thread. A warp goes on until all its
// lanes are at a barrier, and only then does the next one start.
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

// The rest is for a kernel's threads. What would be undefined on a GPU ends the process.

[[noreturn]] void Trap(const char* what);

// Of exactly the launch's size, and NaN at the start of each block.
void* BlockMemory();
bool IsInBlockMemory(const void* data, int64_t size_bytes);

void Barrier(int wait);

// The copy happens when its thread waits.
void StartCopyOf16(void* shared, const void* global);
void AwaitCopies(int wait);

// All 32 lanes give a value, and each sees those of all until its next call.
using LaneValue = std::array<uint64_t, 3>;
const LaneValue* ShareWithWarp(const LaneValue& mine);

}  // namespace shardkeep::emulator
