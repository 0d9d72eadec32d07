#include "train/data/tokenizer/spec.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "train/data/tokenizer/json_fields.h"
#include "train/data/utf8.h"

namespace shardkeep::train {
namespace {

using Kind = PreTokenizerStep::Kind;

constexpr const char* kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// The pattern for the "Digits" pre-tokenizer. It adds the numerals of Unicode 17, since "Digits"
// uses Rust's tables, which are newer than Oniguruma's.
constexpr const char* kNumeralPattern = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

// Returns the bytes that `token` encodes. ByteLevel writes a visible byte as itself, and numbers
// the others from U+0100. Returns nothing for a token with other characters, which no text can
// produce.
std::optional<std::string> FromByteAlphabet(std::string_view token) {
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    const std::string_view character = CharacterAt(token, at);
    at += character.size();
    const char32_t code = CodePoint(character);
    if (code <= 0x20 || (code >= 0x7F && code <= 0xA0) || code == 0xAD || code > 0x143) {
      return std::nullopt;
    }
    bytes += static_cast<char>(code < 0x100    ? code
                               : code <= 0x120 ? code - 0x100
                               : code <= 0x142 ? code - 0x121 + 0x7F
                                               : 0xAD);
  }
  return bytes;
}

class SpecReader {
 public:
  explicit SpecReader(const std::string& origin) : origin_(origin) {}

  // Truncation and padding are ignored, since transformers turns them off unless it is asked for
  // them.
  TokenizerSpec Read(const Json& root) {
    const Json& model = Field(root, "model");
    if (!model.is_object()) Malformed("it has no \"model\"");
    CheckModel(model);
    ReadPreTokenizers(Flatten(Field(root, "pre_tokenizer"), "pretokenizers"));
    for (const Json* normalizer : Flatten(Field(root, "normalizer"), "normalizers")) {
      const std::string type = Text(*normalizer, "type");
      if (type != "NFC") Refuse("the normalizer " + Quoted(type));
      spec_.nfc = true;
    }
    ReadVocabulary(model);
    for (const Json& merge : model.at("merges")) ReadMerge(merge);
    ReadAddedTokens(Field(root, "added_tokens"));
    ReadPostProcessors(Flatten(Field(root, "post_processor"), "processors"));
    return std::move(spec_);
  }

  [[noreturn]] void Malformed(std::string_view cause) const {
    Fail(ErrorKind::kCorrupt,
         {{"To give the one that came with the model", {Set(Option::kTokenizer)}}},
         "{}: not a valid tokenizer.json: {}.", origin_, cause);
  }

 private:
  [[noreturn]] void Refuse(std::string_view feature) const { RefuseTokenizer(origin_, feature); }

  int32_t Id(const Json& value) {
    if (!value.is_number_unsigned() || value.get<uint64_t>() > INT32_MAX) {
      Malformed("a token's id is not a number from 0 to 2^31 - 1");
    }
    spec_.largest_id = std::max(spec_.largest_id, value.get<int32_t>());
    return value.get<int32_t>();
  }

  int32_t IdOf(std::string_view token) const {
    const auto found = ids_.find(token);
    if (found == ids_.end()) Malformed(Quoted(token) + " is used but not in the vocabulary");
    return found->second;
  }

  void CheckModel(const Json& model) const {
    // Early files do not name the model's type.
    const std::string type = Text(model, "type");
    if (type.empty() && !model.contains("merges")) Refuse("a model other than BPE");
    if (!type.empty() && type != "BPE") Refuse("the model " + Quoted(type));
    if (Flag(model, "byte_fallback")) Refuse("SentencePiece-style BPE (byte_fallback)");
    const Json& dropout = Field(model, "dropout");
    if (!dropout.is_null() && dropout.get<double>() != 0) Refuse("BPE dropout");
    for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      if (!Text(model, key).empty()) Refuse(fmt::format("BPE with {}", key));
    }
  }

  void ReadPreTokenizers(const std::vector<const Json*>& parts) {
    bool has_bytes = false;
    for (const Json* part : parts) {
      const std::string type = Text(*part, "type");
      if (has_bytes) Refuse("a pre-tokenizer after ByteLevel");
      if (type == "ByteLevel") {
        has_bytes = true;
        if (Flag(*part, "add_prefix_space", true)) spec_.steps.push_back({Kind::kAddPrefixSpace});
        if (Flag(*part, "use_regex", true)) spec_.steps.push_back({.pattern = kGpt2Pattern});
      } else if (type == "Digits") {
        const char* repeat = Flag(*part, "individual_digits") ? "" : "+";
        spec_.steps.push_back({.pattern = std::string(kNumeralPattern) + repeat});
      } else if (type == "Split") {
        ReadSplit(*part);
      } else {
        Refuse("the pre-tokenizer " + Quoted(type));
      }
    }
    if (!has_bytes) Refuse("BPE over characters (there is no ByteLevel pre-tokenizer)");
  }

  void ReadSplit(const Json& split) {
    const std::string behavior = Text(split, "behavior");
    const bool only_matches = behavior == "Removed" && Flag(split, "invert");
    if (behavior != "Isolated" && !only_matches) {
      Refuse("Split with the behavior " + Quoted(behavior));
    }
    if (!split.at("pattern").contains("Regex")) Refuse("Split at a plain string");
    spec_.steps.push_back({only_matches ? Kind::kKeepOnlyMatches : Kind::kIsolateMatches,
                           Text(split.at("pattern"), "Regex")});
  }

  void ReadVocabulary(const Json& model) {
    for (const auto& [token, value] : model.at("vocab").get_ref<const Json::object_t&>()) {
      const int32_t id = Id(value);
      ids_.emplace(token, id);
      if (auto bytes = FromByteAlphabet(token)) {
        spec_.bpe.vocabulary.push_back({std::move(*bytes), id});
      }
    }
    spec_.bpe.ignore_merges = Flag(model, "ignore_merges");
    spec_.bpe.fuse_unknown = Flag(model, "fuse_unk");
    // The unknown token need not be in the vocabulary if every byte has a token.
    const auto is_byte = [](const VocabularyEntry& entry) { return entry.bytes.size() == 1; };
    if (!Field(model, "unk_token").is_null() &&
        std::ranges::count_if(spec_.bpe.vocabulary, is_byte) < 256) {
      spec_.bpe.unknown_id = IdOf(Text(model, "unk_token"));
    }
  }

  void ReadMerge(const Json& merge) {
    std::string left;
    std::string right;
    if (merge.is_string()) {
      const auto& both = merge.get_ref<const std::string&>();
      if (both.starts_with("#version")) return;
      const size_t space = both.find(' ');
      if (space == std::string::npos) Malformed("the merge " + Quoted(both) + " is not a pair");
      left = both.substr(0, space);
      right = both.substr(space + 1);
    } else {
      left = merge.at(0).get<std::string>();
      right = merge.at(1).get<std::string>();
    }
    spec_.bpe.merges.push_back({IdOf(left), IdOf(right), IdOf(left + right)});
  }

  // The tokenizers library numbers new tokens from the vocabulary's size, whatever ids they state.
  void ReadAddedTokens(const Json& list) {
    std::map<std::string, AddedToken> tokens;
    auto next_id = static_cast<int32_t>(ids_.size());
    for (const Json& entry : list) {
      const std::string content = entry.at("content").get<std::string>();
      if (content.empty()) continue;
      const auto in_vocabulary = ids_.find(content);
      const int32_t id = tokens.contains(content)      ? tokens[content].id
                         : in_vocabulary != ids_.end() ? in_vocabulary->second
                                                       : next_id++;
      spec_.largest_id = std::max(spec_.largest_id, id);
      tokens[content] = {.content = content,
                         .id = id,
                         .single_word = Flag(entry, "single_word"),
                         .lstrip = Flag(entry, "lstrip"),
                         .rstrip = Flag(entry, "rstrip"),
                         .normalized = Flag(entry, "normalized", !Flag(entry, "special"))};
    }
    for (auto& [content, token] : tokens) spec_.added_tokens.push_back(std::move(token));
  }

  void ReadPostProcessors(const std::vector<const Json*>& parts) {
    bool has_template = false;
    for (const Json* part : parts) {
      const std::string type = Text(*part, "type");
      if (type == "ByteLevel") continue;  // As a post-processor, ByteLevel only trims offsets.
      if (std::exchange(has_template, true)) Refuse("a second post-processor that adds tokens");
      if (type == "TemplateProcessing") {
        ReadTemplate(*part);
      } else if (type == "RobertaProcessing" || type == "BertProcessing") {
        spec_.ids_before = {Id(part->at("cls").at(1))};
        spec_.ids_after = {Id(part->at("sep").at(1))};
      } else {
        Refuse("the post-processor " + Quoted(type));
      }
    }
  }

  void ReadTemplate(const Json& processor) {
    int texts = 0;
    for (const Json& piece : processor.at("single")) {
      if (piece.contains("Sequence")) {
        ++texts;
        continue;
      }
      const std::string name = Text(piece.at("SpecialToken"), "id");
      for (const Json& id : processor.at("special_tokens").at(name).at("ids")) {
        (texts == 0 ? spec_.ids_before : spec_.ids_after).push_back(Id(id));
      }
    }
    if (texts != 1) Refuse("a template that does not hold the text exactly once");
  }

  const std::string& origin_;
  // The vocabulary, whose keys point into the parsed file.
  std::unordered_map<std::string_view, int32_t> ids_;
  TokenizerSpec spec_;
};

}  // namespace

TokenizerSpec ParseTokenizerJson(std::string_view text, const std::string& origin) {
  // SentencePiece's file is a Protocol Buffers message. These bytes are the tags of its first piece
  // and of that piece's text.
  if (text.size() > 4 && text[0] == '\n' && text[2] == '\n' && text.substr(4).starts_with('<')) {
    RefuseTokenizer(origin, "a SentencePiece model");
  }
  const Json root = ParseJsonObject(text, origin);
  SpecReader reader(origin);
  try {
    return reader.Read(root);
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    reader.Malformed(Printable(cause.substr(cause.find(']') + 2, 200)));
  }
}

void RefuseTokenizer(const std::string& origin, std::string_view feature) {
  Fail(ErrorKind::kUnsupported,
       "{}: Shardkeep tokenizes with byte-level BPE, and does not support {}. Tokenize the text "
       "with transformers, save the ids with numpy.save, and set data.path to that .npy file.",
       origin, feature);
}

}  // namespace shardkeep::train
