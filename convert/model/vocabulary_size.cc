#include "convert/model/vocabulary_size.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "ckpt/base/text.h"
#include "convert/containers/json_file.h"
#include "convert/model/config.h"

namespace shardkeep {
namespace {

std::optional<std::string> TokenizerFile(const Source& source, std::string_view name) {
  const std::string object = std::string(kFilePrefix).append(name);
  const std::optional<size_t> index = source.FindObject(object);
  if (!index || !source.objects()[*index].is_bytes ||
      source.objects()[*index].size_bytes > kMaxSideFileBytes) {
    return std::nullopt;
  }
  return source.ReadObject(object).AsBytes();
}

// Finds the ids in a tokenizer's JSON file as it streams by. The parsed form of a large
// tokenizer.json would take hundreds of megabytes.
class TokenIdFinder final : public Json::json_sax_t {
 public:
  // Set `is_flat` for a file such as vocab.json, which is one object that maps tokens to ids.
  explicit TokenIdFinder(bool is_flat) : is_flat_(is_flat) {}

  int64_t own_tokens() const { return own_tokens_; }
  int64_t added_tokens() const { return added_tokens_; }

  bool number_unsigned(uint64_t value) override {
    const int64_t end = static_cast<int64_t>(std::min<uint64_t>(value, INT32_MAX)) + 1;
    if (is_flat_ ? path_.size() == 1 : path_.size() == 3 && IsInVocabulary())
      own_tokens_ = std::max(own_tokens_, end);
    if (path_.size() == 3 && path_[0] == "added_tokens" && path_[2] == "id")
      added_tokens_ = std::max(added_tokens_, end);
    return true;
  }

  bool key(std::string& name) override {
    path_.back() = name;
    if (path_.size() == 2 && path_[0] == "added_tokens_decoder" && name.size() < 10)
      added_tokens_ = std::max(added_tokens_, ParseDecimal(name).value_or(-1) + 1);
    return true;
  }

  bool start_array(size_t /*size*/) override {
    // A Unigram model's vocabulary is a list of pairs, in which a token's id is its position.
    if (path_.size() == 3 && IsInVocabulary()) ++own_tokens_;
    return Enter();
  }
  bool start_object(size_t /*size*/) override { return Enter(); }
  bool end_array() override { return Leave(); }
  bool end_object() override { return Leave(); }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    own_tokens_ = added_tokens_ = 0;
    return false;
  }

 private:
  bool IsInVocabulary() const { return path_[0] == "model" && path_[1] == "vocab"; }

  bool Enter() {
    constexpr size_t kMaxDepth = 64;
    path_.emplace_back();
    return path_.size() < kMaxDepth;
  }

  bool Leave() {
    path_.pop_back();
    return true;
  }

  bool is_flat_;
  std::vector<std::string> path_;  // The current key at each level. It is empty in an array.
  int64_t own_tokens_ = 0;
  int64_t added_tokens_ = 0;
};

TokenIdFinder TokenIdsIn(const Source& source, std::string_view name, bool is_flat) {
  TokenIdFinder finder(is_flat);
  if (const std::optional<std::string> text = TokenizerFile(source, name))
    Json::sax_parse(*text, &finder);
  return finder;
}

std::optional<uint64_t> TakeVarint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  return std::nullopt;
}

// Returns the number of tokens in a SentencePiece model, or 0 if `bytes` are not one. The model is
// a protocol buffer in which each message in field 1 is a token.
int64_t SentencePieceTokens(std::string_view bytes) {
  int64_t tokens = 0;
  while (!bytes.empty()) {
    const std::optional<uint64_t> tag = TakeVarint(bytes);
    const std::optional<uint64_t> size = TakeVarint(bytes);
    if (!tag || *tag % 8 != 2 || !size || *size > bytes.size()) return 0;
    if (*tag / 8 == 1) ++tokens;
    bytes.remove_prefix(*size);
  }
  return tokens;
}

// Returns the size of the vocabulary without added tokens, for a tokenizer that has no
// tokenizer.json.
int64_t SlowTokenizerTokens(const Source& source) {
  if (const int64_t tokens = TokenIdsIn(source, "vocab.json", true).own_tokens(); tokens > 0)
    return tokens;
  if (const std::optional<std::string> text = TokenizerFile(source, "vocab.txt"))
    return std::ranges::count(*text, '\n') + (text->empty() || text->ends_with('\n') ? 0 : 1);
  for (const char* name : {"tokenizer.model", "spiece.model"}) {
    if (const std::optional<std::string> bytes = TokenizerFile(source, name))
      return SentencePieceTokens(*bytes);
  }
  return 0;
}

}  // namespace

TokenizerSize ReadTokenizerSize(const Source& source) {
  const TokenIdFinder fast = TokenIdsIn(source, "tokenizer.json", false);
  const int64_t own = fast.own_tokens() > 0 ? fast.own_tokens() : SlowTokenizerTokens(source);
  return {.tokens = std::max({own, fast.added_tokens(),
                              TokenIdsIn(source, "added_tokens.json", true).own_tokens(),
                              TokenIdsIn(source, "tokenizer_config.json", false).added_tokens()}),
          .is_exact = own > 0};
}

}  // namespace shardkeep
