// The contents of tests/data/format-v*, which use every feature of the format. They must never
// change.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tests/support/random_tensors.h"

namespace shardkeep::testing {

std::vector<TestTensor> SampleTensors();
std::map<std::string, Value> SampleObjects();

// Saves the sample tensors and objects from three ranks. The checkpoint also has "tied", an alias
// of "grid", an attribute on "dtype.F8_E4M3", and a per-rank object "rng" and tensor "noise", both
// holding the rank.
void WriteSample(const std::string& directory);

}  // namespace shardkeep::testing
