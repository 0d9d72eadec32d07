#include "train/data/tokenizer/sentence_piece.h"

#include <sentencepiece_processor.h>

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "train/data/tokenizer/unigram_json.h"

namespace shardkeep::train {
namespace {

constexpr int64_t kUsualSentinels = 100;
constexpr size_t kMostKnownWords = 1 << 16;

std::string SentinelName(size_t index) { return fmt::format("<extra_id_{}>", index); }

}  // namespace

SentencePiece::SentencePiece(const TokenizerFile& file, int64_t vocab_size)
    : origin_(file.origin), processor_(std::make_unique<sentencepiece::SentencePieceProcessor>()) {
  UnigramJson json;
  if (file.is_json) json = ReadUnigramJson(file.text, file.origin);
  if (!processor_->LoadFromSerializedProto(file.is_json ? json.model : file.text).ok()) {
    Fail(ErrorKind::kCorrupt,
         "{}: SentencePiece cannot load this tokenizer. Copy the model's spiece.model or "
         "tokenizer.json again.",
         file.origin);
  }
  added_ = std::move(json.added_tokens);
  const int pieces = processor_->GetPieceSize();
  if (!file.is_json) {
    for (int id = 0; id < pieces; ++id) {
      // mT5's file does have the sentinels, each as a piece with a leading word marker.
      const std::string& piece = processor_->IdToPiece(id);
      if (const size_t at = piece.find("<extra_id_"); at != std::string::npos) {
        added_[piece.substr(at)] = id;
      } else if (processor_->IsControl(id) || processor_->IsUnknown(id)) {
        added_[piece] = id;
      }
    }
    const int64_t count = sentinels().empty() ? std::min(kUsualSentinels, vocab_size - pieces) : 0;
    for (int i = 0; i < count; ++i)
      added_[SentinelName(i)] = static_cast<int32_t>(pieces + count - 1 - i);
  }
  largest_id_ = pieces - 1;
  for (const auto& [content, id] : added_) largest_id_ = std::max(largest_id_, id);
}

SentencePiece::~SentencePiece() = default;

std::vector<int32_t> SentencePiece::sentinels() const {
  std::vector<int32_t> ids;
  while (added_.contains(SentinelName(ids.size())))
    ids.push_back(added_.at(SentinelName(ids.size())));
  return ids;
}

// The text is encoded word by word, as transformers does it. Over a long text, the FP32 sums of the
// pieces' scores would be too coarse to choose between close ones.
std::vector<int32_t> SentencePiece::Encode(std::string_view text) {
  std::vector<int32_t> ids;
  size_t word = 0;
  for (size_t at = 0; at < text.size();) {
    auto token = added_.end();
    // Among the added tokens that match here, the last in sorted order is the longest.
    for (auto each = added_.lower_bound(text.substr(at, 1));
         each != added_.end() && each->first[0] == text[at]; ++each) {
      if (text.substr(at).starts_with(each->first)) token = each;
    }
    const bool is_token = token != added_.end();
    if (!is_token && std::string_view(" \t\r\n").find(text[at]) == std::string_view::npos) {
      ++at;
      continue;
    }
    AddWord(text.substr(word, at - word), ids);
    if (is_token) ids.push_back(token->second);
    word = at += is_token ? token->first.size() : 1;
  }
  AddWord(text.substr(word), ids);
  return ids;
}

void SentencePiece::AddWord(std::string_view word, std::vector<int32_t>& ids) {
  if (word.empty()) return;
  if (known_words_.size() >= kMostKnownWords) known_words_.clear();
  const auto [known, is_new] = known_words_.try_emplace(std::string(word));
  if (is_new) {
    if (const auto status = processor_->Encode(word, &known->second); !status.ok()) {
      Fail(ErrorKind::kCorrupt, "{}: SentencePiece fails with this tokenizer: {}", origin_,
           status.ToString());
    }
  }
  ids.insert(ids.end(), known->second.begin(), known->second.end());
  constexpr size_t kLongestKnownWord = 64;
  if (word.size() > kLongestKnownWord) known_words_.erase(known);
}

}  // namespace shardkeep::train
