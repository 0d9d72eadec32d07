// Saves a matrix that is cut by rows, and loads it cut by columns on another number of ranks:
//
//   mpirun -n 4 save_and_load save checkpoint
//   mpirun -n 3 save_and_load load checkpoint
#include <cstdio>
#include <string>
#include <vector>

#include "ckpt/shardkeep.h"

namespace sk = shardkeep;

namespace {

constexpr int64_t kRows = 1000;
constexpr int64_t kColumns = 64;

float ValueAt(int64_t row, int64_t column) { return static_cast<float>(row * kColumns + column); }

void SaveRows(const std::string& path, const sk::Context& context, int rank, int ranks) {
  const sk::Sharding mine = sk::EvenSplit(sk::Whole("weight", {kRows, kColumns}), 0, ranks, rank);
  const sk::Range rows = sk::ChunkRange(kRows, ranks, rank);
  std::vector<float> weight;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = 0; column < kColumns; ++column) weight.push_back(ValueAt(row, column));
  }

  sk::StateDict state;
  state.Add(mine, sk::DType::kF32, weight.data());
  state.SetObject("step", 1000);
  sk::Save(state, path, context, {.overwrite = true});
  std::printf("rank %d saved rows %ld:%ld\n", rank, rows.begin, rows.end);
}

bool LoadColumns(const std::string& path, const sk::Context& context, int rank, int ranks) {
  const sk::Sharding mine = sk::EvenSplit(sk::Whole("weight", {kRows, kColumns}), 1, ranks, rank);
  std::vector<float> weight(mine.size());

  sk::StateDict state;
  state.Add(mine, sk::DType::kF32, weight.data());
  state.SetObject("step");
  sk::Load(state, path, context);

  const sk::Range columns = sk::ChunkRange(kColumns, ranks, rank);
  bool right = true;
  for (int64_t i = 0; i < mine.size(); ++i) {
    right = right && weight[i] == ValueAt(i / columns.size(), columns.begin + i % columns.size());
  }
  std::printf("rank %d loaded columns %ld:%ld of step %ld: %s\n", rank, columns.begin, columns.end,
              state.object("step").AsInt(), right ? "correct" : "WRONG");
  return right;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string mode = argc == 3 ? argv[1] : "";
  if (mode != "save" && mode != "load") {
    std::fputs("usage: mpirun -n RANKS save_and_load save|load PATH\n", stderr);
    return 2;
  }
  try {
    // A program that has started MPI itself would call MakeMpiCommunicator.
    const std::unique_ptr<sk::Communicator> world = sk::JoinWorld();
    const sk::Context context{.communicator = world.get()};
    const int rank = world ? world->rank() : 0;
    const int ranks = world ? world->size() : 1;
    if (mode == "load") return LoadColumns(argv[2], context, rank, ranks) ? 0 : 1;
    SaveRows(argv[2], context, rank, ranks);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());  // Every rank gets the same error.
    return 2;
  }
}
