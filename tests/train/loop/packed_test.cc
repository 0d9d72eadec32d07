// These tests check that packing and splitting sequences changes nothing that a model computes.
#include <map>

#include <gmock/gmock.h>

#include "ckpt/load.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/loop/tiny_run.h"
#include "train/cpu/cpu_device.h"
#include "train/data/proteins.h"
#include "train/eval/inputs.h"
#include "train/loop/batching.h"
#include "train/model/families.h"
#include "train/state/starting_point.h"

namespace shardkeep::train {
namespace {

// Returns the totals of one micro-batch of `samples`, with dropout, on `cp` ranks.
Totals TotalsOf(const std::string& model, const std::vector<Sample>& samples, int cp = 1) {
  Totals totals;
  testing::RunRanks(cp, [&](const Context& context, int rank) {
    const auto architecture = ReadArchitecture(model, "config.json", nullptr, {}, context);
    const std::unique_ptr<Device> device = OpenCpuDevice(1);
    Strategy strategy(*architecture, {{.cp = cp}, {DType::kF32, 32}}, *device, context);
    DistributedAdam adam(
        strategy.buckets(), {}, MasterWeights::kNone, [](const std::string&) { return 0.0F; },
        *device, strategy.memory());
    StateDict weights;
    strategy.buckets().DescribeWeights(kWeightPrefix, weights);
    Load(weights, *FreshWeights(architecture->schema(), 1), context);
    strategy.Begin({.with_backward = true, .with_dropout = true});
    strategy.Run(ShardForContext({Pack(samples, 0)}, strategy.topology().mesh(), 1));
    strategy.FinishWithUpdate(adam, 0);
    if (rank == 0) totals = strategy.ReadTotals();
  });
  return totals;
}

void ExpectSameTotals(const Totals& found, const Totals& expected) {
  EXPECT_EQ(found.labels, expected.labels);
  EXPECT_NEAR(found.loss / expected.loss, 1, 1e-5);
  EXPECT_NEAR(found.grad_squares / expected.grad_squares, 1, 1e-4);
}

TEST(PackedTest, PackedAndPaddedBatchesGiveTheSameLossAndGradient) {
  std::vector<Sample> packed;
  for (const int length : {19, 3, 32, 8}) {
    std::vector<int32_t> ids(length);
    for (int i = 0; i < length; ++i) ids[i] = 4 + i * length % 23;
    packed.push_back(MaskResidues(ids, 0.4, length));
    packed.back().source.assign(ids.begin(), ids.begin() + length / 2);
  }
  std::vector<Sample> padded = packed;
  PadAlike(padded, kProteinPad);
  for (const std::string& model : {TinyEsm(2, 2), TinyT5(2, 2, 2), TinyLlama(2, 1, 2)}) {
    const Totals expected = TotalsOf(model, padded);
    ExpectSameTotals(TotalsOf(model, packed), expected);
    ExpectSameTotals(TotalsOf(model, packed, 3), expected);
    ExpectSameTotals(TotalsOf(model, padded, 2), expected);
  }
}

TEST(PackedTest, RankWithNoLabelsOrOnlyPaddingGivesNoNan) {
  Sample sample = {{0, kMaskedResidue, 2}, {kNoLabel, 7, kNoLabel}};
  ExpectSameTotals(TotalsOf(TinyEsm(2, 2), {sample}, 4), TotalsOf(TinyEsm(2, 2), {sample}));
  sample.labels[1] = kNoLabel;
  const Totals none = TotalsOf(TinyEsm(2, 2), {sample}, 2);
  EXPECT_EQ(none.mean_loss(), 0);
  EXPECT_EQ(none.grad_squares, 0);
}

TEST(PackedTest, RanksShareAnEpochsTokensAndMasksWhateverTheLayout) {
  const TinyRun run(TinyEsm(2, 1), 300);
  const auto batches_of = [&](int ranks, const std::string& layout) {
    // Each rank's map is keyed by sample and position.
    std::vector<std::map<std::pair<int64_t, int32_t>, std::pair<int32_t, int32_t>>> by_rank(ranks);
    run.With(ranks, layout,
             {"parallel.layout=" + layout, "train.global_batch=36", "data.seq_len=32"},
             [&](Trainer& trainer, const Context& context) {
               const int cp = trainer.session().strategy().topology().sizes().cp;
               for (const auto& [first, pack, source] :
                    trainer.session().batches().Next().micro_batches) {
                 EXPECT_LE(pack.cu_seqlens.back(), 32);
                 for (int64_t i = 0; i < pack.sequences(); ++i) {
                   for (int row = pack.cu_seqlens_padded[i] / cp;
                        row < pack.cu_seqlens_padded[i + 1] / cp; ++row) {
                     if (pack.positions[row] >= pack.cu_seqlens[i + 1] - pack.cu_seqlens[i])
                       continue;
                     if (first + i >= trainer.session().loader().size()) continue;
                     by_rank[context.group().rank()][{first + i, pack.positions[row]}] = {
                         pack.ids[row], pack.labels[row]};
                   }
                 }
               }
               EXPECT_EQ(trainer.session().loader().consumed(), 0);
             });
    for (auto& more : std::span(by_rank).subspan(1)) {
      by_rank[0].merge(more);
      EXPECT_THAT(more, ::testing::IsEmpty());
    }
    return by_rank[0];
  };
  const auto alone = batches_of(1, "dp=1");
  EXPECT_GT(alone.size(), 300);
  EXPECT_EQ(batches_of(6, "cp=2,dp=3"), alone);
  EXPECT_EQ(batches_of(3, "cp=3"), alone);
}

}  // namespace
}  // namespace shardkeep::train
