// What a tokenizer.json says, as far as it bears on the ids.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep::train {

struct VocabularyEntry {
  std::string bytes;  // As they stand in the text, not in ByteLevel's alphabet.
  int32_t id = 0;
};

struct Merge {
  int32_t left = 0;
  int32_t right = 0;
  int32_t result = 0;
};

struct BpeSpec {
  std::vector<VocabularyEntry> vocabulary;
  std::vector<Merge> merges;          // The first has the highest priority.
  bool ignore_merges = false;         // A word that is in the vocabulary is taken whole.
  std::optional<int32_t> unknown_id;  // Without one, a byte that has no token is dropped.
  bool fuse_unknown = false;
};

struct AddedToken {
  std::string content;
  int32_t id = 0;
  bool single_word = false;
  bool lstrip = false;
  bool rstrip = false;
  bool normalized = false;
};

struct PreTokenizerStep {
  enum class Kind : uint8_t { kIsolateMatches, kKeepOnlyMatches, kAddPrefixSpace };

  Kind kind = Kind::kIsolateMatches;
  std::string pattern;  // In Oniguruma's syntax.
};

struct TokenizerSpec {
  std::vector<AddedToken> added_tokens;
  bool nfc = false;
  std::vector<PreTokenizerStep> steps;
  BpeSpec bpe;
  std::vector<int32_t> ids_before;  // Around the whole text.
  std::vector<int32_t> ids_after;
  int32_t largest_id = 0;
};

// Throws Error, naming `origin`: kCorrupt for a malformed file, and kUnsupported for anything that
// would change the ids and has no place in a TokenizerSpec.
TokenizerSpec ParseTokenizerJson(std::string_view text, const std::string& origin);

// Throws Error (kUnsupported), with the advice to tokenize elsewhere.
[[noreturn]] void RefuseTokenizer(const std::string& origin, std::string_view feature);

}  // namespace shardkeep::train
