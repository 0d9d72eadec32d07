// Parses a tokenizer.json for byte-level BPE into plain data, keeping all that affects the ids.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep::train {

struct VocabularyEntry {
  // The token's bytes as they appear in the text, and not in ByteLevel's alphabet.
  std::string bytes;
  int32_t id = 0;
};

struct Merge {
  int32_t left = 0;
  int32_t right = 0;
  int32_t result = 0;
};

struct BpeSpec {
  std::vector<VocabularyEntry> vocabulary;
  std::vector<Merge> merges;   // The merges, with the one of the highest priority first.
  bool ignore_merges = false;  // If true, a word that is in the vocabulary is taken whole.
  // The id for a byte that has no token. If it is absent, such a byte is dropped.
  std::optional<int32_t> unknown_id;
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
  std::string pattern;  // The regular expression, in Oniguruma's syntax.
};

struct TokenizerSpec {
  std::vector<AddedToken> added_tokens;
  bool nfc = false;
  std::vector<PreTokenizerStep> steps;
  BpeSpec bpe;
  // The ids of the special tokens that are added before and after the whole text.
  std::vector<int32_t> ids_before;
  std::vector<int32_t> ids_after;
  int32_t largest_id = 0;
};

// Parses `text`, the contents of a tokenizer.json. Throws Error, naming `origin`: kCorrupt for a
// malformed file, and kUnsupported for any feature that would change the ids and that a
// TokenizerSpec cannot express.
TokenizerSpec ParseTokenizerJson(std::string_view text, const std::string& origin);

// Throws Error (kUnsupported), saying that the tokenizer at `origin` uses `feature`, and advising
// to tokenize the text with transformers.
[[noreturn]] void RefuseTokenizer(const std::string& origin, std::string_view feature);

}  // namespace shardkeep::train
