// Tensors, cuts and memory layouts for property tests. The loops here are plain on purpose: they
// are the reference for the engine's index arithmetic, and share none of it.
#pragma once

#include <cstdint>
#include <list>
#include <random>
#include <string>
#include <vector>

#include "ckpt/model/source.h"
#include "ckpt/model/state_dict.h"

namespace shardkeep::testing {

// A random generator. It uses only the raw output of std::mt19937_64, which is the same in every
// standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int64_t Between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(engine_() % (most - least + 1));
  }
  bool OneIn(int64_t count) { return Between(1, count) == 1; }
  std::string Bytes(int64_t size);

 private:
  std::mt19937_64 engine_;
};

struct TestTensor {
  std::string name;
  DType dtype = DType::kU8;
  Dims shape;
  std::string bytes;  // The elements in row-major order.

  // Returns the row-major bytes of `box`.
  std::string BytesOf(const Box& box) const;
};

TestTensor MakeTensor(Random& random, std::string name, DType dtype, Dims shape);

// Returns a tensor of any dtype, with up to four dimensions and about `max_elements` elements. It
// is sometimes a scalar or empty.
TestTensor RandomTensor(Random& random, std::string name, int64_t max_elements);

// Returns boxes that cover the tensor exactly once, in groups that belong on one rank: the cells of
// a grid, flat ranges of column strips, or what repeated halving leaves.
std::vector<std::vector<Box>> RandomCut(Random& random, const TestTensor& tensor);

// Returns the CRC-64/XZ of `bytes`, computed one bit at a time.
uint64_t PlainCrc(std::string_view bytes);

std::string ReadWhole(const Source& source, const std::string& name);

// One rank's state, with the memory behind it.
class TestState {
 public:
  StateDict dict;

  // Lays each box out with random strides: permuted, padded or reversed. The memory holds the
  // tensor's values if `filled`, and otherwise only a filler.
  void Add(Random& random, const TestTensor& tensor, const std::vector<Box>& boxes, bool filled);

  // Returns whether every piece holds its tensor's values, and all padding its filler.
  bool IsAsExpected() const;

 private:
  struct Memory {
    std::string actual;
    std::string expected;
  };

  std::list<Memory> memory_;
};

// Deals a random cut of each tensor to the ranks, with replicas, and leaves some ranks without.
std::vector<TestState> Distribute(Random& random, const std::vector<TestTensor>& tensors, int ranks,
                                  bool filled);

}  // namespace shardkeep::testing
