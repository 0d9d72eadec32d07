#include "train/data/tokenizer/unigram_json.h"

#include <algorithm>
#include <vector>

#include <openssl/evp.h>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "train/data/tokenizer/json_fields.h"

namespace shardkeep::train {
namespace {

// Tags from sentencepiece_model.proto. Each is a field's number times 8, plus its wire type.
constexpr char kPiecesTag = 1 * 8 + 2;
constexpr char kNormalizerTag = 3 * 8 + 2;
constexpr char kPieceTextTag = 1 * 8 + 2;
constexpr char kPieceScoreTag = 2 * 8 + 5;
constexpr char kPieceKindTag = 3 * 8;
constexpr char kCharacterMapTag = 2 * 8 + 2;
enum class PieceKind : char { kNormal = 1, kUnknown = 2, kControl = 3 };

std::string Delimited(char tag, std::string_view bytes) {
  std::string field(1, tag);
  size_t size = bytes.size();
  for (; size >= 0x80; size >>= 7) field += static_cast<char>(size | 0x80);
  field += static_cast<char>(size);
  return field.append(bytes);
}

[[noreturn]] void RefuseStep(const std::string& origin, const std::string& what) {
  Fail(ErrorKind::kUnsupported,
       "{}: this is no SentencePiece tokenizer like T5's: it has {}. Give the model's "
       "spiece.model, or "
       "tokenize the text with transformers and give the ids as .npy.",
       origin, what);
}

std::string FromBase64(const std::string& text, const std::string& origin) {
  std::string bytes(text.size(), '\0');
  const int size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                   reinterpret_cast<const unsigned char*>(text.data()),
                                   static_cast<int>(text.size()));
  const auto padding = std::ranges::count(text, '=');
  if (size < padding) {
    Fail(ErrorKind::kCorrupt, "{}: its precompiled_charsmap is not Base64. Copy the file again.",
         origin);
  }
  bytes.resize(size - padding);
  return bytes;
}

// Returns the serialized NormalizerSpec for the tokenizer.json at `root`. Steps that only trim and
// join spaces are skipped, since SentencePiece does that anyway.
std::string NormalizerOf(const Json& root, const std::string& origin) {
  std::string normalizer;
  for (const Json* step : Flatten(Field(root, "normalizer"), "normalizers")) {
    const std::string type = Text(*step, "type");
    if (type == "Precompiled" && normalizer.empty()) {
      normalizer =
          Delimited(kCharacterMapTag, FromBase64(Text(*step, "precompiled_charsmap"), origin));
    } else if (type != "Strip" &&
               (type != "Replace" || Text(Field(*step, "pattern"), "Regex") != " {2,}")) {
      RefuseStep(origin, "the normalizer " + Quoted(type));
    }
  }
  for (const Json* step : Flatten(Field(root, "pre_tokenizer"), "pretokenizers")) {
    const std::string type = Text(*step, "type");
    if (type != "Metaspace" && type != "WhitespaceSplit")
      RefuseStep(origin, "the pre-tokenizer " + Quoted(type));
  }
  return normalizer;
}

UnigramJson Rebuild(const Json& root, const std::string& origin) {
  const Json& model = root.at("model");
  // Early files do not name the model's type, but only a Unigram model stores its vocabulary as an
  // array.
  if (!Field(model, "vocab").is_array())
    RefuseStep(origin, "the model " + Quoted(Text(model, "type")));
  if (Flag(model, "byte_fallback")) RefuseStep(origin, "byte_fallback");

  UnigramJson result;
  for (const Json& token : Field(root, "added_tokens")) {
    const std::string content = Text(token, "content");
    if (Flag(token, "single_word")) RefuseStep(origin, "the single word " + Quoted(content));
    if (Flag(token, "normalized") && content.find_first_of("\n\r\t") != std::string::npos) {
      RefuseStep(origin, fmt::format("the added token {}, which transformers finds at every space "
                                     "unless it is added with normalized=False",
                                     Quoted(content)));
    }
    if (!content.empty()) result.added_tokens[content] = token.at("id").get<int32_t>();
  }
  const auto unknown_id = model.at("unk_id").get<int64_t>();
  int64_t id = 0;
  for (const Json& entry : model.at("vocab")) {
    const auto text = entry.at(0).get<std::string>();
    std::string piece = Delimited(kPieceTextTag, text) + kPieceScoreTag;
    AppendScalar(piece, entry.at(1).get<float>());
    piece += kPieceKindTag;
    piece += static_cast<char>(id++ == unknown_id                   ? PieceKind::kUnknown
                               : result.added_tokens.contains(text) ? PieceKind::kControl
                                                                    : PieceKind::kNormal);
    result.model += Delimited(kPiecesTag, piece);
  }
  result.model += Delimited(kNormalizerTag, NormalizerOf(root, origin));
  return result;
}

}  // namespace

UnigramJson ReadUnigramJson(std::string_view text, const std::string& origin) {
  const Json root = ParseJsonObject(text, origin);
  try {
    return Rebuild(root, origin);
  } catch (const Json::exception& error) {
    Fail(ErrorKind::kCorrupt,
         "{}: this is not a tokenizer.json as transformers saves it: {}. Copy the file again.",
         origin, Printable(error.what()));
  }
}

}  // namespace shardkeep::train
