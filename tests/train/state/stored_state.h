// Makes checkpoints for the tests of a run's starting point.
#pragma once

#include <cstring>
#include <map>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/random_tensors.h"

namespace shardkeep::testing {

template <typename T>
TestTensor TensorOf(std::string name, DType dtype, Dims shape, const std::vector<T>& values) {
  return {std::move(name), dtype, std::move(shape),
          std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T))};
}

template <typename T>
std::vector<T> ValuesOf(const Source& source, const std::string& name) {
  const std::string bytes = ReadWhole(source, name);
  std::vector<T> values(bytes.size() / sizeof(T));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

class StoredStateTest : public ::testing::Test {
 protected:
  SourcePtr Stored(const std::vector<TestTensor>& tensors,
                   const std::map<std::string, Value>& objects = {}) {
    TestState state;
    for (const TestTensor& tensor : tensors)
      state.Add(random, tensor, {WholeBox(tensor.shape)}, true);
    for (const auto& [name, value] : objects) state.dict.SetObject(name, value);
    const std::string path = dir / ("saved-" + std::to_string(saves_++));
    Save(state.dict, path);
    return OpenCheckpoint(path);
  }

  // Expects `source` to hold exactly `tensors`. It loads them in random cuts, into random strides.
  void ExpectHolds(const SourcePtr& source, const std::vector<TestTensor>& tensors) {
    ASSERT_EQ(source->tensors().size(), tensors.size());
    for (int round = 0; round < 3; ++round) {
      std::vector<TestState> states = Distribute(random, tensors, 1, false);
      Load(states[0].dict, *source, {}, {.exclude = {"optimizer.step"}});
      ASSERT_TRUE(states[0].IsAsExpected()) << "round " << round;
    }
  }

  TempDir dir;
  Random random{1};

 private:
  int saves_ = 0;
};

}  // namespace shardkeep::testing
