#include "train/data/tokenizer/tokenizer.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "train/data/tokenizer/added_tokens.h"
#include "train/data/tokenizer/bpe.h"
#include "train/data/tokenizer/nfc.h"
#include "train/data/tokenizer/pre_tokenizer.h"
#include "train/data/tokenizer/spec.h"

namespace shardkeep::train {

Tokenizer::Tokenizer(std::string_view json, const std::string& json_origin, std::string text_origin)
    : text_origin_(std::move(text_origin)) {
  TokenizerSpec spec = ParseTokenizerJson(json, json_origin);
  largest_id_ = spec.largest_id;
  ids_ = std::move(spec.ids_before);
  ids_after_ = std::move(spec.ids_after);

  std::vector<AddedToken> raw;
  std::vector<AddedToken> normalized;
  for (AddedToken& token : spec.added_tokens) {
    if (token.normalized && spec.nfc) token.content = ToNfc(token.content);
    (token.normalized ? normalized : raw).push_back(std::move(token));
  }

  steps_.push_back(MakeBpeStep(std::move(spec.bpe), ids_));
  std::ranges::reverse(spec.steps);
  for (const PreTokenizerStep& step : spec.steps) {
    steps_.push_back(MakePreTokenizer(step, json_origin, *steps_.back()));
  }
  if (!normalized.empty()) {
    steps_.push_back(MakeAddedTokenStep(std::move(normalized), *steps_.back(), ids_));
  }
  if (spec.nfc) steps_.push_back(MakeNfcStep(*steps_.back()));
  if (!raw.empty()) steps_.push_back(MakeAddedTokenStep(std::move(raw), *steps_.back(), ids_));
}

std::vector<int32_t> Tokenizer::Write(std::string_view text, bool is_last) {
  try {
    steps_.back()->Write(text, is_last);
  } catch (const Error& error) {
    FailBecause(
        error,
        "{}: {}. Break that up with spaces or punctuation, or tokenize the text with transformers "
        "and give the ids as .npy.",
        text_origin_, error.message());
  }
  if (is_last) ids_.insert(ids_.end(), ids_after_.begin(), ids_after_.end());
  return std::exchange(ids_, {});
}

}  // namespace shardkeep::train
