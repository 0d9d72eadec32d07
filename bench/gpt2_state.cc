#include "bench/gpt2_state.h"

#include <string>
#include <utility>

namespace shardkeep::bench {
namespace {

std::vector<std::pair<std::string, Dims>> Parameters() {
  constexpr int64_t kWidth = 768;
  std::vector<std::pair<std::string, Dims>> all = {{"wte.weight", {50257, kWidth}},
                                                   {"wpe.weight", {1024, kWidth}}};
  const auto add = [&](const std::string& name, const Dims& shape) {
    all.emplace_back(name + ".weight", shape);
    all.emplace_back(name + ".bias", Dims{shape.back()});
  };
  for (int layer = 0; layer < 12; ++layer) {
    const std::string block = "h." + std::to_string(layer);
    add(block + ".ln_1", {kWidth});
    add(block + ".attn.c_attn", {kWidth, 3 * kWidth});
    add(block + ".attn.c_proj", {kWidth, kWidth});
    add(block + ".ln_2", {kWidth});
    add(block + ".mlp.c_fc", {kWidth, 4 * kWidth});
    add(block + ".mlp.c_proj", {4 * kWidth, kWidth});
  }
  add("ln_f", {kWidth});
  return all;
}

// Calls visit(word, value) with each 16-bit word in the memory of `dict`, and the value that
// belongs there.
template <typename Visitor>
void ForEachWord(const StateDict& dict, Visitor visit) {
  uint64_t seed = 0;
  for (const auto& [name, tensor] : dict.tensors()) {
    seed += uint64_t{1} << 32;
    const int64_t words = ByteCount(tensor.info.dtype, 1) / 2;
    for (const Piece& piece : tensor.pieces) {
      auto* next = static_cast<uint16_t*>(piece.data);
      const int64_t first = FlatIndex(WholeBox(tensor.info.shape), piece.box.offset);
      for (int64_t row = 0; row < ElementCount(piece.box.shape) / piece.box.shape.back(); ++row) {
        const uint64_t start = seed + (first + row * tensor.info.shape.back()) * words;
        for (int64_t i = 0; i < piece.box.shape.back() * words; ++i) {
          // The values are scrambled, so that a disk cannot compress them.
          const uint64_t mixed = (start + i) * 0x9E3779B97F4A7C15;
          visit(*next++, static_cast<uint16_t>((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 >> 48));
        }
      }
    }
  }
}

}  // namespace

Gpt2State::Gpt2State(int matrix_dim, int rank, int ranks) {
  std::vector<std::pair<Sharding, DType>> arrays;
  for (const auto& [name, shape] : Parameters()) {
    const Sharding mine =
        EvenSplit(Whole(name, shape), shape.size() == 2 ? matrix_dim : 0, ranks, rank);
    arrays.emplace_back(Prefixed(mine, "model."), DType::kBF16);
    for (const char* prefix :
         {"optimizer.master.", "optimizer.exp_avg.", "optimizer.exp_avg_sq."}) {
      arrays.emplace_back(Prefixed(mine, prefix), DType::kF32);
    }
  }
  int64_t size = 0;
  for (const auto& [sharding, dtype] : arrays) size += ByteCount(dtype, sharding.size());
  memory_.resize(size);
  std::byte* next = memory_.data();
  for (const auto& [sharding, dtype] : arrays) {
    dict_.Add(sharding, dtype, next);
    next += ByteCount(dtype, sharding.size());
  }
  dict_.SetObject("step", 1000);
}

void Gpt2State::Fill() {
  ForEachWord(dict_, [](uint16_t& word, uint16_t value) { word = value; });
}

bool Gpt2State::IsFilled() const {
  bool filled = true;
  ForEachWord(dict_, [&](uint16_t word, uint16_t value) { filled &= word == value; });
  return filled;
}

void Gpt2State::Clear() { std::memset(memory_.data(), 0, memory_.size()); }

}  // namespace shardkeep::bench
