#pragma once

#include <memory>
#include <string>

#include "ckpt/context.h"
#include "train/device/device.h"

namespace shardkeep::train {

// Collective. `kind` is "auto", "cpu" or "cuda". The CPU gets the context's threads, or else this
// rank's share of the cores that it may use.
std::unique_ptr<Device> OpenDevice(const std::string& kind, const Context& context);

}  // namespace shardkeep::train
