#include "tests/support/sample.h"

#include <limits>
#include <list>

#include "ckpt/save.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

std::vector<Box> SampleBoxes(const TestTensor& tensor, int rank) {
  if (tensor.name == "grid")
    return {{{0, 2 * int64_t{rank}}, {3, 2}}, {{3, 2 * int64_t{2 - rank}}, {2, 2}}};
  if (tensor.name == "flat") {
    std::vector<Box> boxes = FlatRangeBoxes({{0, 0}, {7, 4}}, ChunkRange(28, 3, rank));
    for (const Box& box : FlatRangeBoxes({{0, 4}, {7, 5}}, ChunkRange(35, 3, 2 - rank)))
      boxes.push_back(box);
    return boxes;
  }
  if (tensor.name == "pinwheel") {
    if (rank == 0) return {{{0, 0}, {2, 4}}, {{4, 2}, {2, 4}}};
    if (rank == 1) return {{{0, 4}, {4, 2}}, {{2, 0}, {4, 2}}};
    return {{{2, 2}, {2, 2}}};
  }
  if (tensor.name.starts_with("dtype.")) return {{{rank, 0}, {1, 4}}};
  return {WholeBox(tensor.shape)};
}

}  // namespace

std::vector<TestTensor> SampleTensors() {
  Random random(1);
  std::vector<TestTensor> tensors = {
      MakeTensor(random, "grid", DType::kF32, {5, 6}),
      MakeTensor(random, "flat", DType::kBF16, {7, 9}),
      MakeTensor(random, "pinwheel", DType::kI16, {6, 6}),
      MakeTensor(random, "blocks", DType::kU8, {3, 3001}),
      MakeTensor(random, "scalar", DType::kI64, {}),
      MakeTensor(random, "empty", DType::kF16, {3, 0}),
      MakeTensor(random, "a/b %@ \"权重\"", DType::kF64, {2}),
  };
  for (int code = 0; code < 22; ++code) {
    const auto dtype = static_cast<DType>(code);
    tensors.push_back(MakeTensor(random, "dtype." + std::string(DTypeName(dtype)), dtype, {3, 4}));
  }
  return tensors;
}

std::map<std::string, Value> SampleObjects() {
  const Value odd = Value::List({std::numeric_limits<double>::infinity(),
                                 std::numeric_limits<double>::quiet_NaN(),
                                 -0.0,
                                 {},
                                 true});
  return {
      {"step", 1000},
      {"nested", Value::Dict({{"betas", Value::Tuple({0.9, 0.999})},
                              {7, odd},
                              {Value::Tuple({1, "größe"}), Value::Bytes(std::string("\0\xFF", 2))},
                              {"set", Value::Tagged("set", Value::List({-1, 2}))}})},
      {"nothing", Value::Bytes("")},
      {"files/config.json", Value::Bytes("{}\n")},
      {"large", Value::Bytes(Random(2).Bytes(66'000))}};
}

void WriteSample(const std::string& directory) {
  RunRanks(3, [&](const Context& context, int rank) {
    StateDict state;
    std::list<std::string> memory;
    for (const TestTensor& tensor : SampleTensors()) {
      std::vector<Piece> pieces;
      for (const Box& box : SampleBoxes(tensor, rank)) {
        pieces.push_back(DensePiece(box, memory.emplace_back(tensor.BytesOf(box)).data()));
      }
      TensorOptions options;
      if (tensor.dtype == DType::kF8E4M3) options.attributes = {{"scale", "scalar"}};
      state.AddPieces(tensor.name, tensor.dtype, tensor.shape, pieces, options);
    }
    state.AddAlias("tied", "grid");
    for (const auto& [name, value] : SampleObjects()) state.SetObject(name, value);
    state.SetPerRankObject("rng", rank);
    state.Add(Whole("noise", {}), DType::kI32, &rank, {.per_rank = true});
    Save(state, directory, context);
  });
}

}  // namespace shardkeep::testing
