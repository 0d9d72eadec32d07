// Stores a step's metric as an extension of its manifest, so that it is committed with the step.
#pragma once

#include <optional>

#include "ckpt/model/tensor.h"

namespace shardkeep {

void StoreMetric(double metric, Attributes& extensions);
std::optional<double> StoredMetric(const Attributes& extensions);

}  // namespace shardkeep
