// Chooses and opens the device that each rank trains on.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/device/cuda_plugin.h"
#include "train/device/device.h"

namespace shardkeep::train {

// Opens this rank's device, whose `kind` is "auto", "cpu" or "cuda". The CPU gets the context's
// threads, or else this rank's share of the cores that it may use. "auto" is CUDA if each rank can
// have a GPU. If there is a driver but they cannot, a warning says why. `tf32` lets a GPU's F32
// products use TF32. Throws Error if `kind` is unknown, or is "cuda" and a rank cannot have a GPU.
// All ranks must call this together.
std::unique_ptr<Device> OpenDevice(const std::string& kind, bool tf32, const Context& context);

// Returns a GPU's ordinal for each rank, given the GPUs that each rank sees. A rank gets its first
// usable GPU that no earlier rank has. That suits launchers that show a rank all GPUs of its host,
// and those that show it one. Throws Error (kUnsupported) if no GPU is left for a rank.
//
// `host_ids` has each rank's NCCL_HOSTID, which may be empty or absent. NCCL takes ranks with
// different ids for those of different hosts, so they share a GPU if no free one is left.
std::vector<int> AssignGpus(const std::vector<std::vector<GpuInfo>>& visible,
                            std::vector<std::string> host_ids = {});

}  // namespace shardkeep::train
