// These tests cover remedies, notes and results as they pass between ranks and threads.
#include <atomic>

#include "ckpt/base/archive.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

// Returns each change that the remedies ask for, such as "exclude a b" or "no strict".
std::vector<std::string> ChangesOf(const std::vector<Remedy>& remedies) {
  std::vector<std::string> changes;
  for (const Remedy& remedy : remedies) {
    for (const OptionChange& change : remedy.changes) {
      std::string& text = changes.emplace_back(change.is_set ? "" : "no ");
      text += OptionName(change.option);
      for (const std::string& value : change.values) text += " " + value;
    }
  }
  return changes;
}

class AdviceTest : public ::testing::Test {
 protected:
  StateDict StateOf(const std::vector<std::string>& names, DType dtype = DType::kF32) {
    StateDict state;
    for (const std::string& name : names) state.Add(Whole(name, {1}), dtype, &memory);
    return state;
  }

  std::vector<std::string> AdviceForLoad(StateDict state, const LoadOptions& options = {}) {
    return ChangesOf(ErrorOf([&] { Load(state, path, base, options); }).remedies());
  }

  TempDir directory;
  const std::string path = directory / "checkpoint";
  HookedFileSystem fs;
  const Context base{.file_system = &fs, .threads = 1};
  double memory = 0;
};

TEST_F(AdviceTest, OnRootRunsOnceAndGivesEveryRankItsTypedResult) {
  std::atomic<int> calls = 0;
  RunRanks(3, [&](const Context& context, int rank) {
    const Group group = context.group();
    group.OnRoot([&] { ++calls; });
    EXPECT_TRUE(group.OnRoot([&] { return rank == 0; }));
    EXPECT_EQ(group.OnRoot([&] { return std::to_string(rank); }), "0");
    EXPECT_EQ(group.OnRoot([] { return std::optional<int64_t>(); }), std::nullopt);
    EXPECT_THAT(group.OnRoot([&] { return std::pair(rank, std::vector{4, 5}); }),
                Pair(0, ElementsAre(4, 5)));
  });
  EXPECT_EQ(calls, 1);
}

TEST_F(AdviceTest, RemediesReachAllRanksFromTheOneThatFails) {
  const Error error = RanksError(3, [&](const Context& context, int rank) {
    context.group().OnAll([&] {
      if (rank == 2)
        Fail(ErrorKind::kNoSpace, {{"To go on", {Set(Option::kExclude, {"a"})}}}, "full.");
    });
  });
  EXPECT_EQ(error.kind(), ErrorKind::kNoSpace);
  EXPECT_EQ(error.message(), "rank 2: full.");
  EXPECT_THAT(ChangesOf(error.remedies()), ElementsAre("exclude a"));
}

TEST_F(AdviceTest, RemediesSurviveAnAsynchronousSave) {
  const StateDict state = StateOf({"w"});
  Save(state, path, base);
  for (const bool asks_handle : {true, false}) {
    const auto job = [&](const Context& context, int) {
      Saver saver(context);
      const SaveHandle handle = saver.SaveAsync(state, path);
      if (asks_handle) handle.Wait();
      saver.Wait();
    };
    const Error error = RanksError(2, job, base);
    EXPECT_THAT(ChangesOf(error.remedies()), ElementsAre("overwrite"));
    EXPECT_THAT(std::string(error.message()), ::testing::EndsWith("Choose another path."));
  }
}

TEST_F(AdviceTest, ABlockingSaveCallsItsCallbacksToo) {
  std::vector<std::string> calls;
  const SaveReport report = Save(
      StateOf({"w"}), path, base,
      {.after_commit = [&] { calls.push_back(OpenCheckpoint(path, base)->tensors().at(0).name); },
       .on_saved = [&](const SaveReport& given) { calls.push_back(std::to_string(given.bytes)); },
       .earlier_seconds = 1000});
  EXPECT_THAT(calls, ElementsAre("w", "4"));
  EXPECT_GE(report.stall_seconds, 1000);
}

TEST_F(AdviceTest, AStrictLoadNamesPatternsThatExcludeJustWhatIsUnexpected) {
  const std::vector<std::string> odd = {"m.*", "m.[a]", "m.\\a"};
  Save(StateOf({"m.a", odd[0], odd[1], odd[2]}), path, base);
  StateDict state = StateOf({"m.a"});
  const Error error = ErrorOf([&] { Load(state, path, base); });
  EXPECT_THAT(ChangesOf(error.remedies()),
              ElementsAre(::testing::StartsWith("exclude m."), "no strict"));
  const LoadOptions options{.exclude = error.remedies()[0].changes[0].values};
  EXPECT_TRUE(options.Selects("m.a"));
  for (const std::string& name : odd) EXPECT_FALSE(options.Selects(name)) << name;
  EXPECT_THAT(AdviceForLoad(StateOf({"n.a"}), {.rename = {{"m.", "n."}}}),
              ElementsAre("exclude", "no strict"));
}

TEST_F(AdviceTest, ALoadAdvisesOnlyOptionsThatHelp) {
  Save(StateOf({"w", "m.1", "m.2", "m.3", "m.4", "m.5", "m.6", "m.7", "m.8"}), path, base);
  EXPECT_THAT(AdviceForLoad(StateOf({"m.1"})), ElementsAre("exclude", "no strict"));
  EXPECT_THAT(AdviceForLoad(StateOf({"w", "x"})), ElementsAre("no strict"));
  EXPECT_THAT(AdviceForLoad(StateOf({"w"}, DType::kF64)), ElementsAre("cast"));
  EXPECT_THAT(AdviceForLoad(StateOf({"w"}, DType::kI32)), ElementsAre());
}

TEST_F(AdviceTest, AFreshStartIsANoteAndGoingPastDamageIsAWarning) {
  std::vector<NoteLevel> levels;
  Context context = base;
  context.on_note = [&](const Note& note) { levels.push_back(note.level); };
  StateDict state = StateOf({"w"});
  RunManager manager(path, context);
  manager.Resume(state);
  EXPECT_THAT(std::exchange(levels, {}), ElementsAre(NoteLevel::kInfo));
  manager.Save(1, state);
  manager.Save(2, state);
  fs.Remove(ShardsIn(manager.StepPath(2)).at(0));
  RunManager(path, context).Resume(state);
  EXPECT_THAT(levels, ElementsAre(NoteLevel::kWarning, NoteLevel::kWarning));
}

TEST(Utf8Test, BrokenTextIsFoundAtEveryPlaceAmongAscii) {
  for (size_t place = 0; place <= 20; ++place) {
    const auto with = [&](const char* text) { return std::string(20, 'a').insert(place, text); };
    EXPECT_TRUE(IsUtf8(with("\xF0\x9F\x98\x80")));
    // The bad strings are a lone continuation byte, a cut character, an overlong one, a surrogate
    // and U+110000.
    for (const char* bad : {"\x80", "\xE2\x82", "\xC0\xAF", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
      EXPECT_FALSE(IsUtf8(with(bad))) << place;
    }
  }
}

TEST(Utf8Test, TextIsCutAndMeasuredByCharacters) {
  EXPECT_EQ(Utf8Prefix("a\u6f22b", 3), "a");
  EXPECT_EQ(Utf8Prefix("a\u6f22b", 4), "a\u6f22");
  EXPECT_EQ(DisplayWidth("a\u6f22e\u0301"), 4);
}

}  // namespace
}  // namespace shardkeep::testing
