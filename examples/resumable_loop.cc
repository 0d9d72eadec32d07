// A training loop that can be killed at any moment, and started again on any number of ranks:
//
//   mpirun -n 4 resumable_loop run 500
//   torchrun --no-python --nproc-per-node 3 resumable_loop run 1000
//
// The "training" adds to each weight, so the right result is known.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "ckpt/shardkeep.h"

namespace sk = shardkeep;

namespace {

constexpr int64_t kWeights = 100'000;
constexpr int64_t kSaveEvery = 10;

bool Train(const std::string& directory, int64_t last_step, const sk::Context& context) {
  const int rank = context.group().rank();
  const sk::Range mine = sk::ChunkRange(kWeights, context.group().size(), rank);
  std::vector<int64_t> weights(mine.size());
  sk::StateDict state;
  state.Add(sk::Narrow(sk::Whole("model.weight", {kWeights}), 0, mine.begin, mine.end),
            sk::DType::kI64, weights.data());

  sk::RunManager run(directory, context, {.keep_last = 2, .keep_every = 500});
  const std::optional<sk::Resumed> resumed = run.Resume(state);
  const int64_t first_step = resumed ? resumed->step : 0;

  int64_t step = first_step;
  sk::SaveHandle saving;
  while (step < last_step) {
    // The forward and backward passes would come here. They only read the weights, so the copy of
    // the last save runs beside them.
    saving.WaitUntilCopied();
    for (int64_t i = 0; i < mine.size(); ++i) weights[i] += mine.begin + i;
    ++step;
    if (step % kSaveEvery == 0 || step == last_step) {
      saving = run.SaveAsync(step, state, {.background_copy = true});
    }
  }
  run.Wait();

  bool right = true;
  for (int64_t i = 0; i < mine.size(); ++i) right = right && weights[i] == step * (mine.begin + i);
  std::printf("rank %d went from step %ld to %ld: %s\n", rank, first_step, step,
              right ? "correct" : "WRONG");
  return right;
}

}  // namespace

int main(int argc, char** argv) {
  const int64_t last_step = argc == 3 ? std::strtoll(argv[2], nullptr, 10) : 0;
  if (last_step <= 0) {
    std::fputs("usage: resumable_loop RUN LAST_STEP\n", stderr);
    return 2;
  }
  try {
    const std::unique_ptr<sk::Communicator> world = sk::JoinWorld();
    return Train(argv[1], last_step, {.communicator = world.get()}) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
