// These tests cover replicas that differ between ranks and are saved with Replicas::kKeepAll.
#include <set>

#include <fmt/core.h>

#include "ckpt/native/chosen_copies.h"
#include "ckpt/native/format/manifest.h"
#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

const TensorOptions kKeepAllCopies{.replicas = Replicas::kKeepAll};

// A tensor in several versions, and which version of which boxes each rank holds.
struct VersionedTensor {
  struct Holding {
    int rank = 0;
    size_t version = 0;
    std::vector<Box> boxes;
  };

  std::vector<TestTensor> versions;
  std::vector<Holding> holdings;  // The holdings are ordered by group of boxes, and then by rank.

  VersionedTensor(Random& random, const std::string& name, int ranks, int64_t max_elements) {
    versions.push_back(RandomTensor(random, name, max_elements));
    for (int i = 0; i < 2; ++i) {
      versions.push_back(MakeTensor(random, name, versions[0].dtype, versions[0].shape));
    }
    for (const std::vector<Box>& boxes : RandomCut(random, versions[0])) {
      const int64_t sure = random.Between(0, ranks - 1);
      for (int rank = 0; rank < ranks; ++rank) {
        if (rank == sure || !random.OneIn(3)) holdings.push_back({rank, 0, boxes});
      }
    }
  }

  void Drift(Random& random, bool differs) {
    for (Holding& holding : holdings) holding.version = differs ? random.Between(0, 2) : 0;
  }

  // Returns each box with the distinct bytes that it has on the ranks, the lowest rank's first.
  std::map<Box, std::vector<std::string>> Copies() const {
    std::map<Box, std::vector<std::string>> copies;
    for (const auto& [rank, version, boxes] : holdings) {
      for (const Box& box : boxes) {
        const std::string bytes = versions[version].BytesOf(box);
        if (std::ranges::count(copies[box], bytes) == 0) copies[box].push_back(bytes);
      }
    }
    return copies;
  }
};

// The memory of one rank's holdings, and a state that keeps all copies of it.
struct RankState {
  RankState(Random& random, const std::vector<VersionedTensor>& tensors, int rank, bool filled) {
    for (const VersionedTensor& tensor : tensors) {
      memory.Add(random, tensor.versions[0], {}, filled);
      for (const auto& [holder, version, boxes] : tensor.holdings) {
        if (holder == rank) memory.Add(random, tensor.versions[version], boxes, filled);
      }
    }
    for (const auto& [name, tensor] : memory.dict.tensors()) {
      dict.AddPieces(name, tensor.info.dtype, tensor.info.shape, tensor.pieces, kKeepAllCopies);
    }
  }

  TestState memory;
  StateDict dict;
};

class CopiesTest : public ::testing::Test {
 protected:
  void ExpectEachDistinctCopyOnce(const std::vector<VersionedTensor>& tensors,
                                  const std::string& at) {
    const SourcePtr source = OpenCheckpoint(at);
    const SourcePtr firsts = ChooseCopies(source, {.take_first = {"*"}});
    int64_t distinct_bytes = 0;
    for (const VersionedTensor& tensor : tensors) {
      TestTensor first = tensor.versions[0];
      first.bytes = ReadWhole(*firsts, first.name);
      bool differs = false;
      for (const auto& [box, copies] : tensor.Copies()) {
        EXPECT_TRUE(first.BytesOf(box) == copies[0]);
        distinct_bytes += std::ssize(copies) * std::ssize(copies[0]);
        differs = differs || copies.size() > 1;
      }
      if (!differs) continue;
      EXPECT_TRUE(Says(ErrorOf([&] { ReadWhole(*source, first.name); }),
                       ErrorKind::kInvalidArgument, {"different copies", first.name}));
    }
    EXPECT_EQ(WithEveryCopy(*source).contents().TensorBytes(), distinct_bytes);
    EXPECT_TRUE(Verify(at).ok());
  }

  // Saves "w", whose two halves are held by the even and the odd ranks of four. The first half is
  // "aa" on both, and the second differs between them.
  void SaveHalves() {
    RunRanks(
        4,
        [&](const Context& context, int rank) {
          const std::string half(2, rank % 2 == 0 ? 'a' : static_cast<char>('a' + rank));
          StateDict state;
          state.Add(EvenSplit(Whole("w", {4}), 0, 2, rank % 2), DType::kU8, half.data(),
                    kKeepAllCopies);
          state.AddAlias("tied", "w");
          state.SetObject("seen", rank / 3, Replicas::kKeepAll);
          Save(state, path, context);
        },
        base);
  }

  // Returns what each rank gets, if rank r asks for part `part_of[r]` of `parts`.
  std::vector<std::string> LoadParts(int parts, const std::vector<int>& part_of,
                                     const LoadOptions& options = {}) {
    loaded.assign(part_of.size(), std::string(4 / parts, '-'));
    RunRanks(
        static_cast<int>(part_of.size()),
        [&](const Context& context, int rank) {
          StateDict state;
          state.Add(EvenSplit(Whole("w", {4}), 0, parts, part_of[rank]), DType::kU8,
                    loaded[rank].data());
          state.AddAlias("tied", "w");
          Load(state, path, context, options);
        },
        base);
    return loaded;
  }

  TempDir dir;
  std::string path = dir / "checkpoint";
  std::vector<std::string> loaded;
  std::vector<std::string> notes;
  Context base{.on_note = [this](const std::string& note) { notes.push_back(note); }};
};

TEST_F(CopiesTest, EachRankGetsItsOwnBackHoweverAndWheneverTheyDiffer) {
  constexpr int kSaves = 3;
  for (int seed = 0; seed < 40 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Random random(seed);
    const int ranks = static_cast<int>(random.Between(2, 4));
    std::vector<VersionedTensor> tensors;
    for (int64_t i = random.Between(1, 3); i > 0; --i) {
      tensors.emplace_back(random, fmt::format("t{}", i), ranks, random.OneIn(4) ? 300'000 : 300);
    }
    std::vector<std::vector<VersionedTensor>> history;
    for (int save = 0; save < kSaves; ++save) {
      for (VersionedTensor& tensor : tensors) tensor.Drift(random, random.OneIn(2));
      history.push_back(tensors);
    }
    const auto path_of = [&](int save) { return dir / fmt::format("{}-{}", seed, save); };

    RunRanks(
        ranks,
        [&](const Context& context, int rank) {
          Random own(seed * 10 + rank);
          Saver saver(context);
          for (int save = 0; save < kSaves; ++save) {
            const int way = (seed / (save + 1)) % 3;
            const RankState state(own, history[save], rank, true);
            if (way == 0) {
              saver.Save(state.dict, path_of(save));
            } else {
              // The memory is freed while the save is still running.
              saver.SaveAsync(
                  state.dict, path_of(save),
                  {.background_copy = way == 2,
                   .copy_at_once = [](const std::string& name) { return name == "t2"; }});
            }
          }
          saver.Wait();
          for (int save = 0; save < kSaves; ++save) {
            RankState state(own, history[save], rank, false);
            Load(state.dict, path_of(save), context);
            EXPECT_TRUE(state.memory.IsAsExpected()) << "rank " << rank << ", save " << save;
          }
        },
        base);
    for (int save = 0; save < kSaves; ++save)
      ExpectEachDistinctCopyOnce(history[save], path_of(save));
  }
}

TEST_F(CopiesTest, OneBitOfALargeReplicaIsFoundInEveryKindOfSaveAndWarnedOfOnce) {
  constexpr int64_t kRows = 3 * kKiB;
  const std::string bytes = Random(1).Bytes(kRows * 3 * kKiB);
  for (const int64_t whole_width : {3 * kKiB, 6 * kKiB}) {
    for (const bool is_async : {false, true}) {
      notes.clear();
      int metadata_calls = 0;
      RunRanks(
          2,
          [&](const Context& context, int rank) {
            std::string own = bytes;
            StateDict state;
            for (int64_t column = 0; column < whole_width; column += 3 * kKiB) {
              state.AddPieces("w", DType::kU8, {kRows, whole_width},
                              {DensePiece({{0, column}, {kRows, 3 * kKiB}}, own.data())},
                              kKeepAllCopies);
            }
            const MetadataMaker count = [&](const Group&) {
              if (rank == 0) ++metadata_calls;
              return Attributes();
            };
            Saver saver(context);
            for (const bool differs : {false, true, true}) {
              own[5 * kMiB + 1] = static_cast<char>(differs ? rank : 7);
              is_async ? saver.SaveAsync(state, path, {.overwrite = true, .metadata = count}).Wait()
                       : saver.Save(state, path, {.overwrite = true, .metadata = count});
              const std::string saved = own;
              std::ranges::fill(own, 0);
              Load(state, path, context);
              EXPECT_TRUE(own == saved);
              EXPECT_EQ(CopyTableOf(*OpenCheckpoint(path, context)).empty(), !differs);
            }
          },
          base);
      EXPECT_EQ(metadata_calls, 3);
      EXPECT_THAT(notes, ::testing::ElementsAre(::testing::HasSubstr("different copies of 'w'")));
      EXPECT_EQ(NamesIn(path).size(), 3);
    }
  }
}

TEST_F(CopiesTest, AnotherLayoutIsRefusedBeforeAnyMemoryIsWritten) {
  SaveHalves();
  EXPECT_THAT(LoadParts(2, {0, 1, 0, 1}), ::testing::ElementsAre("aa", "bb", "aa", "dd"));
  const std::vector<std::pair<int, std::vector<int>>> others = {
      {2, {0, 1}}, {2, {0, 0, 1, 1}}, {2, {0, 1, 0, 0}}, {4, {0, 2, 1, 3}}, {1, {0, 0, 0, 0}}};
  for (const auto& layout : others) {
    EXPECT_TRUE(Says(ErrorOf([&] { LoadParts(layout.first, layout.second, {.strict = false}); }),
                     ErrorKind::kInvalidArgument, {"different copies of 'w'", "same 4 ranks"}));
    for (const std::string& part : loaded)
      EXPECT_EQ(part.find_first_not_of('-'), std::string::npos);
  }
}

TEST_F(CopiesTest, TakeFirstServesAllRanksOnlyWhereSomeHaveNoCopyOfTheirOwn) {
  SaveHalves();
  const LoadOptions first{.take_first = {"w"}};
  EXPECT_THAT(LoadParts(2, {0, 1, 0, 1}, first), ::testing::ElementsAre("aa", "bb", "aa", "dd"));
  EXPECT_THAT(LoadParts(2, {0, 0, 1, 1}, first), ::testing::ElementsAre("aa", "aa", "bb", "bb"));
  EXPECT_THAT(LoadParts(1, {0}, first), ::testing::ElementsAre("aabb"));
}

TEST_F(CopiesTest, ObjectsAreKeptAlikeAndPatternsFollowARename) {
  SaveHalves();
  const auto load_seen = [&](int ranks, const std::vector<std::string>& take_first) {
    std::vector<int64_t> seen(ranks);
    RunRanks(
        ranks,
        [&](const Context& context, int rank) {
          StateDict state;
          state.SetObject("count");
          Load(state, path, context, {.rename = {{"seen", "count"}}, .take_first = take_first});
          seen[rank] = state.object("count").AsInt();
        },
        base);
    return seen;
  };
  EXPECT_THAT(load_seen(4, {}), ::testing::ElementsAre(0, 0, 0, 1));
  EXPECT_THAT(load_seen(5, {"count"}), ::testing::ElementsAre(0, 0, 0, 0, 0));
  EXPECT_TRUE(
      Says(ErrorOf([&] { load_seen(5, {"seen"}); }), ErrorKind::kInvalidArgument, {"'seen'"}));
}

TEST_F(CopiesTest, ReplicasThatMustAgreeStillFailBesideThoseThatMayDiffer) {
  const Error error = RanksError(
      2,
      [&](const Context& context, int rank) {
        StateDict state;
        state.Add(Whole("free", {1}), DType::kI32, &rank, kKeepAllCopies);
        state.Add(Whole("strict", {1}), DType::kI32, &rank);
        Save(state, path, context);
      },
      base);
  EXPECT_TRUE(Says(error, ErrorKind::kInvalidArgument, {"'strict' has replicas that differ"}));
}

TEST_F(CopiesTest, NameThatACopyWouldTakeIsRefused) {
  for (const bool is_tensor : {false, true}) {
    const Error error = RanksError(
        2,
        [&](const Context& context, int rank) {
          StateDict state;
          for (const char* name : {"x", "x@copy1"}) {
            is_tensor ? state.Add(Whole(name, {1}), DType::kI32, &rank, kKeepAllCopies)
                      : state.SetObject(name, rank, Replicas::kKeepAll);
          }
          Save(state, path, context);
        },
        base);
    EXPECT_TRUE(Says(error, ErrorKind::kInvalidArgument, {"'x@copy1'", "another name"}));
  }
}

TEST_F(CopiesTest, TableThatDoesNotFitTheManifestIsDamage) {
  SaveHalves();
  const Manifest intact = DecodeManifest(Slurp(path + "/manifest"), path);
  const std::vector<std::function<void(CopyTable&)>> flaws = {
      [](CopyTable& table) { table.rank_count = 3; },
      [](CopyTable& table) { table.layout.pop_back(); },
      [](CopyTable& table) { table.tensors["w"][0].box.offset = {3}; },
      [](CopyTable& table) { table.tensors["w"][0].box = {{1}, {3}}; },
      [](CopyTable& table) { table.tensors["w"][0].holders.pop_back(); },
      [](CopyTable& table) { table.tensors["v"] = table.tensors["w"]; },
      [](CopyTable& table) { table.objects["seen"].push_back(Runs::Of({2})); }};
  for (const auto& flaw : flaws) {
    Manifest manifest = intact;
    flaw(manifest.copies);
    EXPECT_EQ(ErrorOf([&] { DecodeManifest(EncodeManifest(manifest), path); }).kind(),
              ErrorKind::kCorrupt);
  }
}

}  // namespace
}  // namespace shardkeep::testing
