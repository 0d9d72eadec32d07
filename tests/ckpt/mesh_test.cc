#include "ckpt/dist/mesh.h"

#include <bit>

#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using ::testing::ElementsAre;
using enum Axis;

::testing::AssertionResult IsRefused(const std::function<void()>& body,
                                     std::initializer_list<std::string_view> parts) {
  return Says(ErrorOf(body), ErrorKind::kInvalidArgument, parts);
}

TEST(MeshTest, GroupsAreMegatrons) {
  const MeshLayout layout({.tp = 2, .cp = 2, .pp = 2}, 16);
  EXPECT_EQ(layout.size(kDp), 2);
  EXPECT_THAT(layout.Members(kTp, 13), ElementsAre(12, 13));
  EXPECT_THAT(layout.Members(kCp, 13), ElementsAre(13, 15));
  EXPECT_THAT(layout.Members(kDp, 13), ElementsAre(9, 13));
  EXPECT_THAT(layout.Members(kPp, 13), ElementsAre(5, 13));
  EXPECT_THAT(layout.Members(kDp | kCp, 13), ElementsAre(9, 11, 13, 15));
  EXPECT_EQ(layout.LocalRank(kDp | kCp, 13), 2);
  EXPECT_THAT(layout.Members(kTp | kPp, 13), ElementsAre(4, 5, 12, 13));
}

TEST(MeshTest, ExpertsAreASecondGridAndNotAFifthFactor) {
  const MeshLayout layout({.tp = 2, .cp = 2, .ep = 4, .pp = 2, .expert_tp = 1}, 16);
  EXPECT_EQ(layout.size(kDp), 2);
  EXPECT_THAT(layout.Members(kExpertTp, 13), ElementsAre(13));
  EXPECT_THAT(layout.Members(kEp, 13), ElementsAre(12, 13, 14, 15));
  EXPECT_THAT(layout.Members(kExpertDp, 13), ElementsAre(9, 13));
  EXPECT_THAT(MeshLayout({.tp = 2, .ep = 4}, 8).Members(kEp, 3), ElementsAre(1, 3, 5, 7));
}

TEST(MeshTest, LocalRanksAreTheCoordinatesOfTheFormula) {
  const MeshLayout layout({.tp = 2, .cp = 3, .ep = 4, .pp = 5, .expert_tp = 3}, 120);
  for (int rank = 0; rank < 120; ++rank) {
    const auto at = [&](Axis axis) { return layout.LocalRank(axis, rank); };
    EXPECT_EQ(rank, at(kTp) + 2 * (at(kCp) + 3 * (at(kDp) + 4 * at(kPp))));
    EXPECT_EQ(rank, at(kExpertTp) + 3 * (at(kEp) + 4 * (at(kExpertDp) + 2 * at(kPp))));
  }
}

TEST(MeshTest, AnyAxesPartitionTheWorld) {
  const MeshLayout layout({.tp = 2, .cp = 3, .ep = 4, .pp = 5, .expert_tp = 3}, 120);
  for (const auto& grid : {std::array{kTp, kCp, kDp, kPp}, {kExpertTp, kEp, kExpertDp, kPp}}) {
    for (int subset = 1; subset < 16; ++subset) {
      Axis axes = grid[std::countr_zero<unsigned>(subset)];
      for (int i = 0; i < 4; ++i) axes = (subset >> i & 1) != 0 ? axes | grid[i] : axes;
      SCOPED_TRACE(AxisName(axes));
      std::vector<std::vector<int>> groups(120 / layout.size(axes));
      for (int rank = 0; rank < 120; ++rank) {
        std::vector<int>& group = groups.at(layout.GroupIndex(axes, rank));
        ASSERT_EQ(layout.LocalRank(axes, rank), std::ssize(group));
        group.push_back(rank);
      }
      for (const std::vector<int>& group : groups) {
        for (const int rank : group) ASSERT_EQ(layout.Members(axes, rank), group);
      }
    }
  }
}

TEST(MeshTest, SizesThatDoNotFitAreRefused) {
  EXPECT_TRUE(IsRefused([] { MeshLayout({.tp = 4, .pp = 2}, 12); },
                        {"12 ranks", "tp x cp x pp = 4 x 1 x 2"}));
  EXPECT_TRUE(IsRefused([] { MeshLayout({.tp = 2, .ep = 3}, 8); }, {"etp x ep x pp = 2 x 3 x 1"}));
  EXPECT_TRUE(IsRefused([] { MeshLayout({.tp = 2, .dp = 2}, 8); }, {"dp is 2", "leave dp=4"}));
  EXPECT_TRUE(IsRefused([] { MeshLayout({.cp = 0}, 8); }, {"cp is 0"}));
  EXPECT_TRUE(IsRefused([] { MeshLayout({}, 0); }, {"ranks is 0"}));
  EXPECT_TRUE(IsRefused([] { MeshLayout({.tp = 1 << 16, .cp = 1 << 16}, 1 << 16); }, {"not fit"}));
  EXPECT_TRUE(IsRefused([] { MeshLayout({}, 8).size(kDp | kEp); }, {"dp-ep", "one grid"}));
  EXPECT_TRUE(IsRefused([] { MeshLayout({}, 8).Members(kDp, 8); }, {"no rank 8"}));
}

TEST(MeshTest, GroupsConnectTheirMembers) {
  RunRanks(8, [](const Context& context, int rank) {
    DeviceMesh mesh(context.communicator, {.tp = 2, .cp = 2, .ep = 4});
    for (const Axis axes : {kTp, kDp, kPp, kDp | kCp, kEp}) {
      Communicator& group = mesh.Group(axes);
      EXPECT_EQ(&group, &mesh.Group(axes));
      EXPECT_EQ(group.size(), mesh.size(axes));
      std::vector<uint64_t> ranks(group.size());
      ranks[group.rank()] = rank;
      group.AllReduce(ranks, Reduction::kSum, context.timeout);
      EXPECT_EQ(std::vector<int>(ranks.begin(), ranks.end()), mesh.members(axes));
      EXPECT_EQ(group.rank(), mesh.local_rank(axes));
    }
  });
}

TEST(MeshTest, ProcessAloneIsAMeshOfOne) {
  DeviceMesh mesh(nullptr, {});
  EXPECT_EQ(mesh.Group(kDp).size(), 1);
  EXPECT_THAT(mesh.members(kTp | kPp), ElementsAre(0));
}

TEST(MeshTest, RanksThatDisagreeAllGetAnError) {
  const auto sizes = [](const Context& context, int rank) {
    DeviceMesh(context.communicator, {.tp = rank == 2 ? 3 : 2});
  };
  EXPECT_TRUE(Says(RanksError(4, sizes), ErrorKind::kInvalidArgument, {"tp=2", "tp=3", "rank 2"}));
  const auto groups = [](const Context& context, int rank) {
    DeviceMesh(context.communicator, {.tp = 2}).Group(rank == 3 ? kDp : kTp);
  };
  EXPECT_TRUE(
      Says(RanksError(4, groups), ErrorKind::kInvalidArgument, {"tp on rank 0", "dp on rank 3"}));
}

}  // namespace
}  // namespace shardkeep::testing
