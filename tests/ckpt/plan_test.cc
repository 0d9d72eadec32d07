#include <algorithm>
#include <set>

#include "bench/simulated_job.h"
#include "ckpt/model/serialization.h"
#include "ckpt/plan/coverage.h"
#include "ckpt/plan/cut_builder.h"
#include "ckpt/plan/save_plan.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

// Returns the plan of a save on `ranks` ranks, which are described with no memory behind them.
template <typename ShardingsOf>
SavePlan PlanFor(int ranks, ShardingsOf shardings_of) {
  SavePlanner planner;
  for (int rank = 0; rank < ranks; ++rank) {
    RankDescription description;
    for (const Sharding& sharding : shardings_of(rank)) {
      for (const Sharding::Tensor& tensor : sharding.tensors) {
        std::vector<Box> boxes;
        boxes.reserve(tensor.parts.size());
        for (const Sharding::Part& part : tensor.parts) boxes.push_back(part.box);
        description.Add({tensor.name, DType::kF32, tensor.shape}, boxes);
      }
    }
    planner.Add(rank, description);
  }
  return std::move(planner).Finish();
}

int64_t Cover(const std::vector<Box>& boxes, const Box& element) {
  return std::ranges::count_if(boxes,
                               [&](const Box& box) { return Intersect(box, element).has_value(); });
}

TEST(CoverageTest, AgreesWithCountingEveryElement) {
  int flawed = 0;
  for (int seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const TestTensor tensor = RandomTensor(random, "t", 200);
    std::vector<Box> boxes;
    for (const auto& group : RandomCut(random, tensor))
      boxes.insert(boxes.end(), group.begin(), group.end());
    ASSERT_FALSE(FindCoverageFlaw(tensor.shape, boxes));
    if (boxes.empty() || tensor.shape.empty()) continue;

    // Moving a box keeps the total volume, which is why counting elements is not enough.
    Box& box = boxes[random.Between(0, std::ssize(boxes) - 1)];
    const int64_t dim = random.Between(0, std::ssize(tensor.shape) - 1);
    if (random.OneIn(2)) box.shape[dim] = random.Between(1, tensor.shape[dim]);
    box.offset[dim] = random.Between(0, tensor.shape[dim] - box.shape[dim]);

    bool exact = true;
    for (int64_t i = 0; i < ElementCount(tensor.shape); ++i) {
      exact = exact && Cover(boxes, FlatRangeBoxes(WholeBox(tensor.shape), {i, i + 1})[0]) == 1;
    }
    const std::optional<CoverageFlaw> flaw = FindCoverageFlaw(tensor.shape, boxes);
    ASSERT_EQ(flaw.has_value(), !exact);
    if (!flaw) continue;
    ++flawed;
    ASSERT_EQ(Cover(boxes, flaw->region) == 0, flaw->boxes.empty());
    for (const size_t i : flaw->boxes) ASSERT_EQ(Intersect(boxes[i], flaw->region), flaw->region);
  }
  EXPECT_GT(flawed, 300);
}

TEST(CutTest, GivesBackExactlyTheBoxesThatItWasBuiltFrom) {
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const TestTensor tensor = RandomTensor(random, "t", 500);
    std::vector<Box> boxes;
    std::vector<size_t> labels;
    for (const std::vector<Box>& group : RandomCut(random, tensor)) {
      boxes.insert(boxes.end(), group.begin(), group.end());
      labels.resize(boxes.size(), random.Between(0, 2));
    }
    const BuiltCut built = BuildCut(tensor.shape, boxes, labels);
    ASSERT_EQ(built.cut.PieceCount(), std::ssize(boxes));
    for (const std::vector<Box>& group : RandomCut(random, tensor)) {
      std::multiset<std::pair<Box, size_t>> expected;
      for (size_t i = 0; i < boxes.size(); ++i) {
        if (Intersect(boxes[i], group[0])) expected.emplace(boxes[i], labels[i]);
      }
      std::multiset<std::pair<Box, size_t>> visited;
      built.cut.ForEachPiece(group[0], [&](int64_t cell, const Box& piece) {
        visited.emplace(piece, labels[built.first_box.at(cell)]);
      });
      ASSERT_EQ(visited, expected);
    }
  }
}

TEST(PlannerTest, ReplicasAreBalancedByBytes) {
  const SavePlan plan = PlanFor(4, [](int rank) {
    std::vector<Sharding> all;
    all.reserve(13);
    for (int i = 0; i < 12; ++i) all.push_back(Whole("small" + std::to_string(i), {100}));
    if (rank == 2) all.push_back(Whole("own", {400}));
    return all;
  });
  Dims elements(4);
  for (size_t i = 0; i < plan.catalog.tensors.size(); ++i) {
    elements[(*plan.catalog.owners[i])[0]] += plan.catalog.tensors[i].shape[0];
  }
  EXPECT_THAT(elements, ::testing::Each(400));
}

TEST(PlannerTest, PlanDoesNotGrowWithTheRanks) {
  const auto size_for = [](int dp) {
    return PlanFor(8 * dp,
                   [&](int rank) {
                     const Sharding columns =
                         EvenSplit(Whole("flat", {4099, 1024}), 1, 8, rank % 8);
                     return std::vector{
                         EvenSplit(Flattened(columns), 0, dp, rank / 8),
                         EvenSplit(EvenSplit(Whole("grid", {4096, 1024}), 1, 8, rank % 8), 0, dp,
                                   rank / 8),
                         EvenSplit(Whole("hybrid", {64}), 0, 8, rank % 8)};
                   })
        .Serialize()
        .size();
  };
  EXPECT_LT(size_for(256), 2500);
  EXPECT_LE(size_for(256), size_for(16) + 256);
}

TEST(PlannerTest, FourTimesTheRanksSendFourTimesTheBytesAndAnOverlapIsStillFound) {
  bench::SimulatedJob job = bench::RowShards(1024, 4096, 8);
  const bench::Gathered small = bench::Gather(bench::RowShards(1024, 1024, 8));
  const bench::Gathered large = bench::Gather(job);
  EXPECT_LE(large.SizeBytes(), 4 * small.SizeBytes());
  EXPECT_LT(large.SizeBytes(), 4096 * 1024);  // This is less than a byte for each piece.
  const SavePlan plan = PlanJob(bench::Gathered(large).Unpack());
  EXPECT_EQ(plan.catalog.tensors.at(1023).cut->PieceCount(), 4096);
  EXPECT_EQ(plan.Serialize().size(), PlanJob(bench::Gathered(small).Unpack()).Serialize().size());

  // One rank holds a row too many of one tensor.
  job.add_boxes = [right = job.add_boxes](int rank, BoxPacker& packer) {
    if (rank != 3000) return right(rank, packer);
    for (int64_t i = 0; i < 1024; ++i) {
      const Box box{{12'000, 0}, {i == 777 ? 5 : 4, 1024 + i % 8}};
      packer.Add({&box, 1});
    }
  };
  EXPECT_TRUE(Says(ErrorOf([&] { PlanJob(bench::Gather(job).Unpack()); }),
                   ErrorKind::kInvalidArgument, {"000777", "overlap", "rank 3000", "rank 3001"}));
}

TEST(PlannerTest, PackedDescriptionsGiveThePlanOfPlainOnes) {
  for (const bench::SimulatedJob& job :
       {bench::LlamaFsdp(2, 48, 6), bench::LlamaFlatBuckets(6, 2, 4, 3),
        bench::LlamaFlatBuckets(2, 2, 2, 5, 100'000'000)}) {
    SavePlanner planner;
    for (int rank = 0; rank < job.ranks; ++rank) {
      const StateDict state = bench::StateOf(job, rank);
      RankDescription description;
      for (const auto& [name, tensor] : state.tensors()) {
        TensorInfo info = tensor.info;
        info.name = StoredName(name, tensor.per_rank, rank, job.ranks);
        std::vector<Box> boxes;
        boxes.reserve(tensor.pieces.size());
        for (const Piece& piece : tensor.pieces) boxes.push_back(piece.box);
        description.Add(std::move(info), std::move(boxes), tensor.replicas);
      }
      for (const auto& [name, target] : state.aliases()) {
        description.Add({.name = name, .alias_of = target}, {});
      }
      planner.Add(rank, description);
    }
    EXPECT_TRUE(PlanJob(bench::Gather(job).Unpack()).Serialize() ==
                std::move(planner).Finish().Serialize());
  }
}

TEST(PlannerTest, PlanTravelsInAFewBytesForEachTensor) {
  for (const int count : {100, 3000}) {
    const SavePlan plan = PlanFor(2, [&](int rank) {
      std::vector<Sharding> shardings;
      shardings.reserve(count);
      for (int i = 0; i < count; ++i) {
        const Sharding whole = Whole("experts." + std::to_string(i) + ".weight", {4, 2 + i % 2});
        shardings.push_back(EvenSplit(whole, 0, 2, rank));
      }
      return shardings;
    });
    const std::string bytes = plan.Serialize();
    EXPECT_LT(std::ssize(bytes), 1000 + 20 * count);
    const SavePlan parsed = SavePlan::Parse(bytes);
    EXPECT_TRUE(Encode(parsed.catalog) == Encode(plan.catalog));
    EXPECT_EQ(parsed.replica_table_of, plan.replica_table_of);
  }
}

TEST(PlannerTest, OneOverlapAmongThousandsOfRanksIsFound) {
  const Error error = ErrorOf([] {
    PlanFor(4096, [](int rank) {
      const int64_t begin = 2 * int64_t{rank};
      return std::vector{Narrow(Whole("a", {8192, 4}), 0, begin, begin + 2),
                         Narrow(Whole("b", {8192, 4}), 0, begin, begin + (rank == 3000 ? 3 : 2))};
    });
  });
  EXPECT_TRUE(Says(error, ErrorKind::kInvalidArgument,
                   {"'b'", "overlap at [6002:6003, 0:4]", "rank 3000", "rank 3001"}));
}

}  // namespace
}  // namespace shardkeep::testing
