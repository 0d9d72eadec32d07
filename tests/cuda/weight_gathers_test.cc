// These tests cover the all-gathers of the weights, which overlap with the next forward pass.
#include <array>
#include <functional>
#include <memory>
#include <utility>

#include <gmock/gmock.h>

#include "ckpt/shardkeep.h"
#include "tests/cuda/gpus.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/loop/tiny_run.h"
#include "train/data/packing.h"
#include "train/loop/batching.h"
#include "train/model/families.h"
#include "train/state/starting_point.h"

namespace shardkeep::train {
namespace {

using testing::Emulator;
using CudaWeightGathersTest = testing::CudaTest;
using EmulatorWeightGathersTest = testing::EmulatorTest;

// A hook that is called before each wait for an all-gather of weights, and returns whether to wait.
using BeforeGatherWait = std::function<bool()>;

// The models here have no sequence parallelism, so only the weights' group reduce-scatters.
class HookedCollectives final : public Collectives {
 public:
  HookedCollectives(std::unique_ptr<Collectives> real, const BeforeGatherWait& hook)
      : real_(std::move(real)), hook_(hook) {}

  int rank() const override { return real_->rank(); }
  int size() const override { return real_->size(); }
  Ticket AllReduce(const Matrix& x) override { return real_->AllReduce(x); }
  Ticket ReduceScatter(const Matrix& whole, const Matrix& part) override {
    return last_reduction_ = real_->ReduceScatter(whole, part);
  }
  Ticket AllGather(const Matrix& part, const Matrix& whole) override {
    return real_->AllGather(part, whole);
  }
  Ticket Send(const Matrix& x, int to) override { return real_->Send(x, to); }
  Ticket Receive(const Matrix& x, int from) override { return real_->Receive(x, from); }
  void Await(Ticket ticket) override {
    const bool is_for_weights = last_reduction_ > 0 && ticket > last_reduction_;
    if (!is_for_weights || !hook_ || hook_()) real_->Await(ticket);
  }

 private:
  std::unique_ptr<Collectives> real_;
  const BeforeGatherWait& hook_;
  Ticket last_reduction_ = 0;
};

class HookedGpu final : public Device {
 public:
  explicit HookedGpu(int ordinal) : real_(testing::OpenGpu({.ordinal = ordinal})) {}

  std::string description() const override { return real_->description(); }
  Ops& ops() override { return real_->ops(); }
  std::shared_ptr<DeviceMemory> memory() override { return real_->memory(); }
  void* Allocate(int64_t size_bytes) override { return real_->Allocate(size_bytes); }
  void Free(void* data, int64_t size_bytes) override { real_->Free(data, size_bytes); }
  void Upload(const void* from, const Matrix& to) override { real_->Upload(from, to); }
  Mark Download(const Matrix& from, void* to) override { return real_->Download(from, to); }
  bool HasReached(Mark mark) override { return real_->HasReached(mark); }
  void WaitFor(Mark mark) override { real_->WaitFor(mark); }
  std::unique_ptr<Collectives> Connect(Communicator& group, Timeout timeout) override {
    return std::make_unique<HookedCollectives>(real_->Connect(group, timeout), before_wait);
  }

  BeforeGatherWait before_wait;

 private:
  std::unique_ptr<Device> real_;
};

// One rank of a GPT-2 with tied embeddings and small buckets, which has taken one step.
struct UpdatedRank {
  UpdatedRank(const Parallelism& sizes, const Context& context)
      : architecture(ReadArchitecture(TinyGpt2(2, 1), "config.json", nullptr, {}, context)),
        device(context.group().rank()),
        strategy(*architecture, {sizes, {DType::kF32, 4}, {.bucket_bytes = 512}}, device, context),
        adam(
            strategy.buckets(), {}, MasterWeights::kNone, [](const std::string&) { return 0.0F; },
            device, strategy.memory()) {
    StateDict weights;
    strategy.buckets().DescribeWeights(kWeightPrefix, weights);
    Load(weights, *FreshWeights(architecture->schema(), 1), context);
    Step();
  }

  void Run(bool with_backward) {
    const Sample sample{.ids = {5, 60, 100, 140}, .labels = {60, 100, 140, 7}};
    strategy.Begin({.with_backward = with_backward});
    strategy.Run(ShardForContext({Pack(std::vector{sample}, 0)}, strategy.topology().mesh(), 1));
  }

  void Step() {
    Run(true);
    strategy.FinishWithUpdate(adam, 0.1F);
  }

  // Returns each bucket's weights as the compute stream sees them now, whether they have arrived or
  // not.
  std::vector<std::string> Peek() {
    std::vector<std::string> buckets;
    for (const GradientBuckets::Bucket& bucket : strategy.buckets().buckets()) {
      std::string& bytes = buckets.emplace_back(bucket.weights.size_bytes(), '\0');
      device.WaitFor(device.Download(bucket.weights, bytes.data()));
    }
    return buckets;
  }

  std::unique_ptr<Architecture> architecture;
  HookedGpu device;
  Strategy strategy;
  DistributedAdam adam;
};

// With tensor parallelism, the embedding's all-reduce must not queue behind all the all-gathers.
TEST_F(EmulatorWeightGathersTest, FirstLayerRunsBeforeTheLastBucketsHaveArrived) {
  for (const Parallelism sizes : {Parallelism{.dp = 2}, Parallelism{.tp = 2, .dp = 2}}) {
    testing::RunRanks(sizes.tp * sizes.dp, [&](const Context& context, int) {
      UpdatedRank rank(sizes, context);
      std::vector<std::string> early;
      Emulator()->TakeCounts();
      rank.device.before_wait = [&] {
        if (!early.empty() || Emulator()->TakeCounts().kernels == 0) return true;
        early = rank.Peek();  // This runs the kernels of the first layer.
        context.group().OnAll([] {});
        return true;
      };
      rank.Run(false);
      const std::vector<std::string> late = rank.Peek();
      ASSERT_EQ(early.size(), late.size());
      size_t missing = 0;
      for (size_t i = 0; i < late.size(); ++i) missing += early[i] != late[i] ? 1 : 0;
      EXPECT_GE(missing, 2);
    });
  }
}

// Returns what two ranks compute in a pass after one update, and the weights that they would save
// after another. They leave out the wait for weights with the number `skipped`, and count all such
// waits in `waits`. A rank that waits for its device also runs the other's all-gathers, so
// `first_rank` waits first.
std::array<std::string, 2> OutcomeWithout(int skipped, int first_rank, int& waits) {
  std::array<std::string, 2> outcome;
  testing::RunRanks(2, [&](const Context& context, int number) {
    UpdatedRank rank({.dp = 2}, context);
    int count = 0;
    rank.device.before_wait = [&] { return count++ != skipped; };
    const auto in_turn = [&](const std::function<void()>& read) {
      for (const int turn : {first_rank, 1 - first_rank}) {
        context.group().OnAll([] {});
        if (number == turn) read();
      }
      context.group().OnAll([] {});
    };
    rank.Step();
    in_turn([&] { AppendScalar(outcome[number], rank.strategy.ReadTotals()); });
    StateDict state;
    rank.strategy.buckets().DescribeWeights(kWeightPrefix, state);
    in_turn([&] {
      for (const std::string& bucket : rank.Peek()) outcome[number] += bucket;
    });
    if (number == 0) waits = count;
  });
  return outcome;
}

TEST_F(EmulatorWeightGathersTest, LeavingOutAnyWaitChangesTheOutcome) {
  int waits = 0;
  const std::array<std::string, 2> sound = OutcomeWithout(-1, 0, waits);
  ASSERT_TRUE(sound[0] == sound[1]);
  ASSERT_TRUE(OutcomeWithout(-1, 1, waits) == sound);
  // The embedding, the attention and the feed-forward network wait, and so does the save.
  EXPECT_GE(waits, 4);
  for (int wait = 0, unused = 0; wait < waits; ++wait) {
    EXPECT_TRUE(OutcomeWithout(wait, 0, unused) != sound ||
                OutcomeWithout(wait, 1, unused) != sound)
        << "wait " << wait;
  }
}

// Expects the same metrics and checkpoints with and without overlap. Step 1 is followed by a step,
// and step 2 by validation and an asynchronous save.
void ExpectOverlapToChangeNoBit(const std::string& model, int ranks, TinyRun::Changes changes) {
  SCOPED_TRACE(::testing::PrintToString(changes));
  const TinyRun run(model);
  changes = changes + TinyRun::Changes{"train.device=cuda",   "train.global_batch=4",
                                       "train.micro_batch=1", "train.validate_every=2",
                                       "checkpoint.every=2",  "optimizer.bucket_size=2KiB"};
  ExpectOnCurve(run.Train(ranks, "overlapped", changes),
                run.Train(ranks, "plain", changes + TinyRun::Changes{"optimizer.overlap=false"}),
                0);
  for (const std::string step : {"/step-00000002", "/step-00000003"}) {
    EXPECT_THAT(Differences(run.Path("overlapped" + step), run.Path("plain" + step)),
                ::testing::IsEmpty());
  }
}

TEST_F(CudaWeightGathersTest, OverlapChangesNoBit) {
  SHARDKEEP_NEEDS_GPUS(4);
  ExpectOverlapToChangeNoBit(TinyT5(2, 2, 2), 4,
                             {"parallel.layout=pp=2,vpp=2", "model.recompute=true"});
  ExpectOverlapToChangeNoBit(
      TinyGpt2(2, 1), 4,
      {"parallel.layout=tp=2", "parallel.sequence_parallel=true", "model.dtype=bf16"});
}

}  // namespace
}  // namespace shardkeep::train
