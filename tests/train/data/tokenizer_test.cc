// tests/cli/test_train_data.py compares the ids with those of the tokenizers library.

#include "train/data/tokenizer/tokenizer.h"

#include <algorithm>
#include <random>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/data/small_tokenizer.h"

namespace shardkeep::train {
namespace {

using testing::ErrorOf;
using testing::Says;

std::string SplitAt(std::string_view pattern, std::string_view behavior = "Isolated") {
  std::string escaped;
  for (const char c : pattern) escaped.append(c == '\\' ? 2 : 1, c);
  return fmt::format(R"("pre_tokenizer": {{"type": "Sequence", "pretokenizers": [
      {{"type": "Split", "pattern": {{"Regex": "{}"}}, "behavior": "{}"}},
      {{"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}}]}})",
                     escaped, behavior);
}

std::vector<std::string> Pipelines() {
  const std::string added = R"("added_tokens": [
      {"content": "<s>", "special": true}, {"content": "<s><s>", "special": true, "rstrip": true},
      {"content": "<l>", "lstrip": true}, {"content": "lal", "single_word": true},
      {"content": "\u00e9!", "normalized": true}, {"content": "\t\t", "special": true}])";
  return {
      SmallTokenizer(),
      SmallTokenizer(added + R"(, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
          {"type": "Digits"}, {"type": "ByteLevel", "add_prefix_space": true}]})"),
      SmallTokenizer(added + R"(, "normalizer": {"type": "NFC"},)" +
                     SplitAt(R"((?i:'s|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|)"
                             R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)")),
  };
}

std::vector<int32_t> Encode(const std::string& json, const std::vector<std::string>& parts) {
  Tokenizer tokenizer(json, "tokenizer.json", "corpus.txt");
  std::vector<int32_t> all;
  for (const std::string& part : parts) {
    for (const int32_t id : tokenizer.Add(part)) all.push_back(id);
  }
  for (const int32_t id : tokenizer.Finish()) all.push_back(id);
  return all;
}

TEST(TokenizerTest, IdsDoNotDependOnWhereTheTextIsCut) {
  const std::vector<std::vector<std::string>> fragments = {
      {"a"},           {"l"},           {"l", "a", "l"}, {"1"},      {" "},
      {" ", " "},      {"\n"},          {"\t"},          {"!"},      {"'", "l", "l"},
      {"<", "s", ">"}, {"<", "l", ">"}, {"e", "\u0301"}, {"\u0323"}, {"\u1100", "\u1161"},
      {"\u11A8"},      {"\u3000"},      {"\U0001F600"},  {"\u4E2D"}};
  for (int seed = 0; const std::string& json : Pipelines()) {
    std::mt19937 rng(++seed);
    for (const unsigned characters_per_part : {1, 3, 20}) {
      SCOPED_TRACE(fmt::format("seed {}, parts of about {}", seed, characters_per_part));
      std::vector<std::string> parts(1);
      for (int i = 0; i < 10000; ++i) {
        for (const std::string& character : fragments[rng() % fragments.size()]) {
          parts.back() += character;
          if (rng() % characters_per_part == 0) parts.emplace_back();
        }
      }
      ASSERT_EQ(Encode(json, parts), Encode(json, {fmt::to_string(fmt::join(parts, ""))}));
    }
  }
}

TEST(TokenizerTest, HoldsBackLittleOfOneEndlessLine) {
  for (const std::string& json : Pipelines()) {
    Tokenizer tokenizer(json, "tokenizer.json", "corpus.txt");
    for (int i = 0; i < 1000; ++i) tokenizer.Add("one,two;\u4E2D\u3002");
    EXPECT_LT(tokenizer.Finish().size(), 50U);
  }
}

// Each of these words would take many minutes if the tokenizer needed quadratic time.
TEST(TokenizerTest, CopesWithHugeWords) {
  constexpr int kParts = 1 << 18;
  const std::string json = Pipelines().back();
  EXPECT_EQ(Encode(json, std::vector<std::string>(kParts, "aaaa")),
            std::vector<int32_t>(kParts, kIdOfAaaa));
  EXPECT_EQ(std::ssize(Encode(json, std::vector<std::string>(kParts, "  "))), kParts);
  EXPECT_EQ(std::ssize(Encode(json, std::vector<std::string>(kParts / 4, "\u0301\u0323"))), kParts);
}

TEST(TokenizerTest, RefusesAWordThatWouldFillTheMemory) {
  Tokenizer tokenizer(SmallTokenizer(), "tokenizer.json", "corpus.txt");
  EXPECT_TRUE(Says(ErrorOf([&] { tokenizer.Add(std::string(kMaxWordBytes + 1, 'z')); }),
                   ErrorKind::kUnsupported, {"corpus.txt", "'zzzz", "longer than 16"}));
}

TEST(TokenizerTest, RefusesWhatItDoesNotImplement) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {SmallTokenizer("", R"("type": "Unigram")"), "'Unigram'"},
      {SmallTokenizer("", R"("byte_fallback": true)"), "SentencePiece"},
      {SmallTokenizer("", R"("dropout": 0.1)"), "dropout"},
      {SmallTokenizer("", R"("end_of_word_suffix": "</w>")"), "end_of_word_suffix"},
      {SmallTokenizer(R"("normalizer": {"type": "NFKC"})"), "'NFKC'"},
      {SmallTokenizer(R"("pre_tokenizer": {"type": "Metaspace"})"), "'Metaspace'"},
      {SmallTokenizer(R"("pre_tokenizer": null)"), "no ByteLevel"},
      {SmallTokenizer(R"("post_processor": {"type": "New"})"), "'New'"},
      {SmallTokenizer(SplitAt("a", "Contiguous")), "'Contiguous'"},
      {SmallTokenizer(SplitAt("a*")), "empty text"},
      {SmallTokenizer(SplitAt("(a")), "parenthesis"},
      {"\n\x0e\n\x05<unk>\x15", "SentencePiece"},
  };
  for (const auto& refused : cases) {
    EXPECT_TRUE(Says(ErrorOf([&] { Encode(refused.first, {}); }), ErrorKind::kUnsupported,
                     {"tokenizer.json", refused.second, ".npy"}));
  }
  // These patterns look back, or mean something else to PCRE2.
  for (const char* pattern : {"^a", "a$", R"(\ba)", "(?<=a)b", R"(\h)", R"(\w)", "a{1,3}+", "a{,3}",
                              "[a[b]]", "[a&&b]", "(?i:ss)", "(?m:.)", R"(\p{Han})", R"(\xE9)"}) {
    EXPECT_TRUE(Says(ErrorOf([&] { Encode(SmallTokenizer(SplitAt(pattern)), {}); }),
                     ErrorKind::kUnsupported, {"in the pattern", pattern}));
  }
}

TEST(TokenizerTest, RefusesAMalformedFile) {
  for (const std::string& json :
       {std::string("{}"), SmallTokenizer().substr(0, 500), SmallTokenizer("", R"("vocab": [])"),
        SmallTokenizer("", R"("vocab": {"a": -1})"), SmallTokenizer("", R"("merges": ["x y"])"),
        SmallTokenizer("", R"("merges": ["aa"])"), SmallTokenizer(R"("added_tokens": [1])")}) {
    EXPECT_TRUE(Says(ErrorOf([&] { Encode(json, {}); }), ErrorKind::kCorrupt, {"tokenizer.json"}));
  }
}

}  // namespace
}  // namespace shardkeep::train
