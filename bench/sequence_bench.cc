// Measures what packing gains, and what context parallelism saves, for ESM-2 8M on protein-like
// lengths.
//
//   sequence_bench packing [ROUNDS]
//   mpirun -n 4 sequence_bench memory
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "bench/timing.h"
#include "ckpt/dist/world.h"
#include "ckpt/load.h"
#include "train/data/proteins.h"
#include "train/eval/inputs.h"
#include "train/loop/batching.h"
#include "train/loop/open_device.h"
#include "train/model/families.h"
#include "train/state/starting_point.h"
#include "train/strategy/strategy.h"

namespace shardkeep::train {
namespace {

constexpr const char* kModel = R"({
  "model_type": "esm", "hidden_size": 320, "intermediate_size": 1280, "num_attention_heads": 20,
  "num_hidden_layers": 6, "position_embedding_type": "rotary", "token_dropout": true,
  "layer_norm_eps": 1e-5})";
constexpr int64_t kLongest = 1024;
constexpr int64_t kBudget = 8 * kLongest;

// Returns `count` random proteins. Their median of 290 residues and mean of 360 are about those of
// Swiss-Prot.
std::vector<Sample> DrawProteins(int count, int seed) {
  std::mt19937 random(seed);
  std::lognormal_distribution<double> residues(std::log(290), 0.66);
  std::vector<Sample> proteins;
  for (int i = 0; i < count; ++i) {
    std::vector<int32_t> ids(std::min<int64_t>(std::llround(residues(random)) + 2, kLongest));
    for (int32_t& id : ids) id = kFirstResidue + static_cast<int32_t>(random() % 20);
    proteins.push_back(MaskResidues(std::move(ids), 0.15, i));
  }
  return proteins;
}

std::vector<MicroBatch> Packed(std::span<const Sample> proteins) {
  const std::vector<int64_t> cuts =
      CutIntoPacks({0, std::ssize(proteins)}, std::ssize(proteins), kBudget,
                   [&](int64_t i) { return std::ssize(proteins[i].ids); });
  std::vector<MicroBatch> batches;
  for (size_t i = 1; i < cuts.size(); ++i) {
    batches.push_back(
        Pack(proteins.subspan(cuts[i - 1], cuts[i] - cuts[i - 1]), cuts[i - 1], {kBudget}));
  }
  return batches;
}

// Returns micro-batches without packing. Each has as many proteins as always fit the budget, padded
// only to the longest among them.
std::vector<MicroBatch> Padded(const std::vector<Sample>& proteins) {
  constexpr int64_t kTogether = kBudget / kLongest;
  std::vector<MicroBatch> batches;
  for (auto first = proteins.begin(); first != proteins.end(); first += kTogether) {
    std::vector<Sample> some(first, first + kTogether);
    PadAlike(some, kProteinPad);
    batches.push_back(Pack(some, first - proteins.begin(), {kBudget}));
  }
  return batches;
}

class Rank {
 public:
  Rank(int cp, const Context& context)
      : architecture_(ReadArchitecture(kModel, "the model", nullptr, {}, context)),
        device_(OpenDevice("auto", false, context)),
        strategy_(*architecture_,
                  {{.cp = cp, .dp = context.group().size() / cp}, {DType::kF32, kBudget}}, *device_,
                  context),
        adam_(
            strategy_.buckets(), {}, MasterWeights::kNone, [](const std::string&) { return 0.0F; },
            *device_, strategy_.memory()),
        state_bytes_(strategy_.memory_bytes()) {
    StateDict weights;
    strategy_.buckets().DescribeWeights(kWeightPrefix, weights);
    Load(weights, *FreshWeights(architecture_->schema(), 1), context);
  }

  // Takes one training step, and returns the loss. The learning rate is 0, so that each step has
  // the same weights.
  double Step(std::vector<MicroBatch> whole) {
    strategy_.Begin({.with_backward = true});
    strategy_.Run(ShardForContext(std::move(whole), strategy_.topology().mesh(), kProteinPad));
    strategy_.FinishWithUpdate(adam_, 0);
    return strategy_.ReadTotals().mean_loss();
  }

  std::string device() const { return device_->description(); }
  // Returns the device memory that the steps so far have taken beside weights, gradients and
  // optimizer state.
  double activation_mib() const {
    return static_cast<double>(strategy_.memory_bytes() - state_bytes_) / kMiB;
  }

 private:
  std::unique_ptr<Architecture> architecture_;
  std::unique_ptr<Device> device_;
  Strategy strategy_;
  DistributedAdam adam_;
  int64_t state_bytes_;
};

void ComparePacking(int rounds, const Context& context) {
  Rank rank(1, context);
  fmt::print("{}\n", rank.device());
  rank.Step(Packed(DrawProteins(8, 0)));
  std::vector<double> ratios;
  for (int round = 1; round <= rounds; ++round) {
    const std::vector<Sample> proteins = DrawProteins(32, round);
    double tokens = 0;
    for (const Sample& protein : proteins) tokens += static_cast<double>(protein.ids.size());
    double losses[2] = {};
    const double packed = bench::SecondsOf([&] { losses[0] = rank.Step(Packed(proteins)); });
    const double padded = bench::SecondsOf([&] { losses[1] = rank.Step(Padded(proteins)); });
    fmt::print("{:.0f} real tokens: packed {:.0f}/s, loss {:.6f}; padded {:.0f}/s, loss {:.6f}\n",
               tokens, tokens / packed, losses[0], tokens / padded, losses[1]);
    ratios.push_back(padded / packed);
  }
  fmt::print("Packed over padded: {:.2f} ({:.2f} to {:.2f}); the target is at least 1.5\n",
             bench::Median(ratios), std::ranges::min(ratios), std::ranges::max(ratios));
}

// Prints the memory of the activations for each cp. It uses the worst case, a full pack that its
// padding takes past the budget.
void CompareMemory(const Context& context) {
  std::vector<Sample> proteins = DrawProteins(64, 0);
  const TokenPack first = Packed(proteins).front().tokens;
  proteins.resize(first.sequences());
  proteins.push_back(
      MaskResidues(std::vector<int32_t>(kBudget - first.ids.size(), kFirstResidue), 0.15, 0));
  double alone = 0;
  for (int cp = 1; context.group().size() % cp == 0; cp *= 2) {
    Rank rank(cp, context);
    const double loss = rank.Step(Packed(proteins));
    if (cp == 1) alone = rank.activation_mib();
    if (context.group().rank() != 0) continue;
    fmt::print("cp={}: {:.0f} MiB of activations, {:.3f} of those at cp=1; loss {:.6f}\n", cp,
               rank.activation_mib(), rank.activation_mib() / alone, loss);
  }
}

}  // namespace
}  // namespace shardkeep::train

int main(int argc, char** argv) {
  try {
    const std::string mode = argc > 1 ? argv[1] : "";
    const std::unique_ptr<shardkeep::Communicator> world = shardkeep::JoinWorld();
    const shardkeep::Context context{.communicator = world.get()};
    if (mode == "packing") {
      shardkeep::train::ComparePacking(argc > 2 ? std::max(1, std::stoi(argv[2])) : 5, context);
    } else if (mode == "memory") {
      shardkeep::train::CompareMemory(context);
    } else {
      throw std::invalid_argument("usage: sequence_bench packing [ROUNDS] | memory");
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
