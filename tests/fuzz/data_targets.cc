// This file has the fuzz targets whose input is a file that the trainer reads.
#include <algorithm>
#include <utility>

#include "ckpt/base/text.h"
#include "tests/fuzz/sandbox.h"
#include "tests/fuzz/targets.h"
#include "train/data/dataset.h"
#include "train/data/proteins.h"
#include "train/data/tokenizer/sentence_piece.h"
#include "train/data/tokenizer/tokenizer.h"

namespace shardkeep::fuzz {
namespace {

std::pair<std::string_view, std::string_view> TwoParts(std::string_view input) {
  const size_t end = std::min(input.find(kSeparator), input.size());
  return {input.substr(0, end), input.substr(std::min(end + kSeparator.size(), input.size()))};
}

void ReadSamples(const Sandbox& sandbox, train::DatasetOptions options) {
  options.seq_len = 4;
  options.cache_directory = "/cache";
  const auto dataset = train::OpenDataset(options, sandbox.context());
  for (const int64_t index : {int64_t{0}, dataset->size() / 2, dataset->size() - 1}) {
    const train::Sample sample = dataset->Get(index, 1);
    Require(std::ssize(sample.ids) == dataset->Measure(index).ids, "a sample has its size");
    for (const int32_t id : sample.ids)
      Require(id >= 0 && id < options.vocab_size, "ids are in the vocabulary");
  }
}

// Returns the ids of `text`, which is encoded whole, or a character at a time if `is_cut`.
std::vector<int32_t> Encode(std::string_view json, std::string_view text, bool is_cut) {
  train::Tokenizer tokenizer(json, "tokenizer.json", "text");
  std::vector<int32_t> ids;
  const auto keep = [&](const std::vector<int32_t>& more) {
    ids.insert(ids.end(), more.begin(), more.end());
  };
  while (!text.empty()) {
    size_t size = is_cut ? 1 : text.size();
    while (size < text.size() && (text[size] & 0xC0) == 0x80) ++size;
    keep(tokenizer.Add(text.substr(0, size)));
    text.remove_prefix(size);
  }
  keep(tokenizer.Finish());
  for (const int32_t id : ids)
    Require(id >= 0 && id <= tokenizer.largest_id(), "no id is past the largest");
  return ids;
}

}  // namespace

void Npy(std::string_view file) {
  Sandbox sandbox;
  sandbox.Put("/in.npy", file);
  ReadSamples(sandbox, {.path = "/in.npy", .vocab_size = 60'000});
}

void MegatronIndex(std::string_view index_and_tokens) {
  const auto [index, tokens] = TwoParts(index_and_tokens);
  Sandbox sandbox;
  sandbox.Put("/in.idx", index);
  sandbox.Put("/in.bin", tokens);
  ReadSamples(sandbox, {.path = "/in", .vocab_size = 60'000});
}

void Fasta(std::string_view file) {
  Sandbox sandbox;
  sandbox.Put("/in.fasta", file);
  ReadSamples(sandbox, {.path = "/in.fasta",
                        .vocab_size = train::kProteinTokens,
                        .task = {.kind = train::Task::Kind::kMaskedResidues}});
}

void Tokenizer(std::string_view json_and_text) {
  auto [json, text] = TwoParts(json_and_text);
  if (!IsUtf8(text)) text = "";  // The reader of text files passes on only UTF-8.
  if (json.find("Unigram") != std::string_view::npos) {
    train::SentencePiece({std::string(json), "tokenizer.json"}, 1000).Encode(text);
    return;
  }
  Require(Encode(json, text, false) == Encode(json, text, true),
          "the ids do not depend on how the text is cut");
}

}  // namespace shardkeep::fuzz
