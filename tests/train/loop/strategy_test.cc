// These tests cover what a step asks of its device, and what the buckets are made of.
#include <map>
#include <memory>
#include <set>

#include <gmock/gmock.h>

#include "tests/support/thread_ranks.h"
#include "tests/train/loop/tiny_run.h"
#include "train/cpu/cpu_device.h"
#include "train/loop/batching.h"
#include "train/model/families.h"

namespace shardkeep::train {
namespace {

struct Counts {
  int allocations = 0;
  int waits = 0;
  int reduce_scatters = 0;
};

class CountedCollectives final : public Collectives {
 public:
  CountedCollectives(std::unique_ptr<Collectives> real, Counts& counts)
      : real_(std::move(real)), counts_(counts) {}

  int rank() const override { return real_->rank(); }
  int size() const override { return real_->size(); }
  Ticket AllReduce(const Matrix& x) override { return real_->AllReduce(x); }
  Ticket ReduceScatter(const Matrix& whole, const Matrix& part) override {
    ++counts_.reduce_scatters;
    return real_->ReduceScatter(whole, part);
  }
  Ticket AllGather(const Matrix& part, const Matrix& whole) override {
    return real_->AllGather(part, whole);
  }
  Ticket Send(const Matrix& x, int to) override { return real_->Send(x, to); }
  Ticket Receive(const Matrix& x, int from) override { return real_->Receive(x, from); }
  void Await(Ticket ticket) override { real_->Await(ticket); }

 private:
  std::unique_ptr<Collectives> real_;
  Counts& counts_;
};

class CountedDevice final : public Device {
 public:
  std::string description() const override { return real_->description(); }
  Ops& ops() override { return real_->ops(); }
  void* Allocate(int64_t size_bytes) override {
    ++counts.allocations;
    return real_->Allocate(size_bytes);
  }
  void Free(void* data, int64_t size_bytes) override { real_->Free(data, size_bytes); }
  void Upload(const void* from, const Matrix& to) override { real_->Upload(from, to); }
  Mark Download(const Matrix& from, void* to) override { return real_->Download(from, to); }
  bool HasReached(Mark mark) override { return real_->HasReached(mark); }
  void WaitFor(Mark mark) override {
    ++counts.waits;
    real_->WaitFor(mark);
  }
  std::unique_ptr<Collectives> Connect(Communicator& group, Timeout timeout) override {
    return std::make_unique<CountedCollectives>(real_->Connect(group, timeout), counts);
  }

  Counts counts;

 private:
  std::unique_ptr<Device> real_ = OpenCpuDevice(1);
};

// One rank of a bf16 model with remainders.
struct Rank {
  Rank(const std::string& model, const Parallelism& sizes, const Context& context,
       BucketOptions buckets = {})
      : architecture(ReadArchitecture(model, "config.json", nullptr, {}, context)),
        strategy(*architecture, {sizes, {DType::kBF16, 8}, InBf16(buckets)}, device, context),
        adam(
            strategy.buckets(), {}, MasterWeights::kRemainders,
            [](const std::string&) { return 0.0F; }, device, strategy.memory()) {}

  static BucketOptions InBf16(BucketOptions options) {
    options.dtype = DType::kBF16;
    return options;
  }

  // Runs a step of 8 samples, whose lengths fall from 8 by `spread`.
  void Step(int64_t spread = 0) {
    const DeviceMesh& mesh = strategy.topology().mesh();
    const auto read = [&](int64_t i) {
      const size_t length = 8 - i * spread % 8;
      return Sample{.ids = std::vector<int32_t>(length, 1),
                    .labels = std::vector<int32_t>(length, 2),
                    .source = std::vector<int32_t>(9 - length, 3)};
    };
    strategy.Begin({.with_backward = true, .with_dropout = true});
    strategy.Run(ShardForContext(AssignMicroBatches(Rows::OfOneEach({0, 8}, {8, 8}), 1, mesh, read),
                                 mesh, 0));
    strategy.FinishWithUpdate(adam, 0.1F);
  }

  // Returns the parameter names that have some of their gradient in an F32 bucket.
  std::set<std::string> Fp32Grads() const {
    std::set<std::string> names;
    for (const GradientBuckets::Bucket& bucket : strategy.buckets().buckets()) {
      EXPECT_EQ(bucket.weights.dtype, DType::kBF16);
      for (const GradientBuckets::Fragment& fragment : bucket.fragments) {
        EXPECT_EQ(fragment.parameter->grad.dtype, bucket.grads.dtype);
        if (bucket.grads.dtype == DType::kF32)
          names.insert(fragment.parameter->sharding.tensors[0].name);
      }
    }
    return names;
  }

  std::unique_ptr<Architecture> architecture;
  CountedDevice device;
  Strategy strategy;
  DistributedAdam adam;
};

TEST(StrategyTest, BucketsHaveFp32GradientsWhereTheModelDeclaresThem) {
  using Names = std::set<std::string>;
  const auto expect = [](const std::string& model, const Names& first, const Names& last) {
    // Sequence parallelism defers the norms' reductions, which must not make them FP32.
    testing::RunRanks(4, [&](const Context& context, int rank) {
      EXPECT_EQ(Rank(model, {.tp = 2, .pp = 2, .sequence_parallel = true}, context).Fp32Grads(),
                rank < 2 ? first : last);
    });
  };
  const Names tables = {"transformer.wte.weight", "transformer.wpe.weight"};
  expect(TinyGpt2(2, 2), tables, {"transformer.wte.weight"});
  expect(TinyGpt2(2, 2, false), tables, {});
  expect(TinyLlama(2, 2, 2), {"model.embed_tokens.weight"}, {});
  const auto table = [](const std::string& stack) {
    return stack + ".block.0.layer.0.SelfAttention.relative_attention_bias.weight";
  };
  expect(TinyT5(2, 1, 1, true), {"shared.weight", table("encoder")},
         {"shared.weight", table("decoder")});
  expect(TinyEsm(2, 2), {"esm.embeddings.word_embeddings.weight"},
         {"esm.embeddings.word_embeddings.weight"});
  EXPECT_EQ(Rank(TinyGpt2(2, 1), {}, {}, {.all_fp32_grads = true}).Fp32Grads().size(), 16);
}

TEST(StrategyTest, StepAfterTheFirstNeitherAllocatesNorWaitsForTheDevice) {
  testing::RunRanks(8, [](const Context& context, int) {
    Rank rank(TinyGpt2(2, 4), {.tp = 2, .pp = 2, .vpp = 2, .dp = 2, .sequence_parallel = true},
              context);
    rank.Step();
    EXPECT_GT(std::exchange(rank.device.counts, {}).allocations, 0);
    rank.Step();
    EXPECT_EQ(rank.device.counts.allocations, 0);
    EXPECT_EQ(rank.device.counts.waits, 0);
    EXPECT_EQ(rank.adam.ReadStepCount(), 2);
  });
}

TEST(StrategyTest, BatchesOfOtherLengthsReuseTheMemory) {
  for (const std::string& model : {TinyT5(2, 2, 2), TinyEsm(2, 4)}) {
    testing::RunRanks(8, [&](const Context& context, int) {
      Rank rank(model, {.tp = 2, .cp = 2, .pp = 2, .vpp = 2, .sequence_parallel = true}, context);
      rank.Step();
      rank.device.counts = {};
      rank.Step(3);
      EXPECT_EQ(rank.device.counts.allocations, 0);
      EXPECT_EQ(rank.device.counts.waits, 0);
    });
  }
}

TEST(StrategyTest, OptimizerStateIsSharedByContextAndDataParallelRanks) {
  testing::RunRanks(6, [](const Context& context, int) {
    const Rank rank(TinyEsm(2, 2), {.cp = 2, .dp = 3}, context);
    EXPECT_EQ(6 * rank.adam.state_bytes(), 5 * rank.strategy.buckets().weight_bytes());
  });
}

TEST(StrategyTest, BucketsAreReducedDuringTheLastBackwardPass) {
  struct Watcher final : Callback {
    explicit Watcher(const Counts& watched) : counts(watched) {}
    void OnMicroBatchEnd(const Unit&) override { started.push_back(counts.reduce_scatters); }

    const Counts& counts;
    std::vector<int> started;
  };
  for (const bool overlap : {true, false}) {
    testing::RunRanks(2, [&](const Context& context, int) {
      Rank rank(TinyLlama(2, 2, 2), {.dp = 2}, context, {.bucket_bytes = 1024, .overlap = overlap});
      Watcher watcher(rank.device.counts);
      rank.strategy.AddCallback(watcher);
      rank.Step();
      const int buckets = static_cast<int>(rank.strategy.buckets().buckets().size());
      EXPECT_EQ(watcher.started, (std::vector<int>{0, 0, 0, 0, 0, 0, 0, overlap ? buckets : 0}));
      EXPECT_EQ(rank.device.counts.reduce_scatters, buckets);
    });
  }
}

TEST(StrategyTest, RemaindersTakeTenBytesForEachWeightOverTheRanks) {
  testing::RunRanks(3, [](const Context& context, int) {
    const Rank rank(TinyLlama(2, 2, 2), {.dp = 3}, context);
    int64_t weights = 0;
    for (const auto& bucket : rank.strategy.buckets().buckets()) weights += bucket.weights.size();
    EXPECT_EQ(3 * rank.adam.state_bytes(), 10 * weights);
  });
}

TEST(StrategyTest, SamplesAreDealtAsByMegatronsSampler) {
  testing::RunRanks(2, [](const Context& context, int number) {
    const Rank rank(TinyLlama(2, 2, 1), {.dp = 2}, context);
    std::vector<int32_t> labels;
    for (const MicroBatch& batch :
         AssignMicroBatches(Rows::OfOneEach({16, 22}, {1}), 2, rank.strategy.topology().mesh(),
                            [](int64_t i) { return Sample{{0}, {static_cast<int32_t>(i)}}; })) {
      labels.insert(labels.end(), batch.tokens.labels.begin(), batch.tokens.labels.end());
    }
    EXPECT_EQ(labels,
              number == 0 ? (std::vector{16, 17, 20, 21}) : (std::vector{18, 19, kNoLabel}));
  });
}

}  // namespace
}  // namespace shardkeep::train
