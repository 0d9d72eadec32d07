#include "train/data/encoding.h"

#include <algorithm>
#include <string>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "train/data/pairs.h"
#include "train/data/proteins.h"
#include "train/data/text_file.h"
#include "train/data/tokenizer/tokenizer.h"

namespace shardkeep::train {
namespace {

const TokenizerFile& TokenizerFor(const DatasetOptions& options) {
  const bool takes_pieces = options.task.kind == Task::Kind::kSourceToTarget;
  if (options.tokenizer && (takes_pieces || options.tokenizer->is_json)) return *options.tokenizer;
  Fail(
      ErrorKind::kInvalidArgument, {{"To give a tokenizer", {Set(Option::kTokenizer)}}},
      "{}: this is text, and the model came without a {}tokenizer.json. Token ids would need none.",
      options.path, takes_pieces ? "spiece.model or a " : "");
}

// Returns whether the file at `path`, which begins with `start`, is meant to hold pairs as JSON,
// even if its first line is broken. Throws Error for a CSV or TSV table. Pairs and tables must not
// be learnt as prose.
bool HoldsPairs(const std::string& path, std::string_view start) {
  std::string name = AsciiLower(path);
  if (name.ends_with(".gz")) name.resize(name.size() - 3);
  if (name.ends_with(".tsv") || name.ends_with(".csv")) {
    Fail(
        ErrorKind::kUnsupported,
        R"({}: this is a table, and the model would learn it as prose. Write each pair as a line like {{"source": "...", "target": "..."}}.)",
        path);
  }
  return name.ends_with(".jsonl") || name.ends_with(".ndjson") || name.ends_with(".json") ||
         StartsAsJson(start);
}

uint64_t ParseWithBpe(const ReadableFile& file, const TokenizerFile& json, TokenSink& sink,
                      const Context& context) {
  Tokenizer tokenizer(json.text, json.origin, file.path());
  sink.ExpectUpTo(tokenizer.largest_id());
  const uint64_t crc = ReadText(file, context.progress,
                                [&](std::string_view part) { sink.Add(tokenizer.Add(part)); });
  sink.Add(tokenizer.Finish());
  return crc;
}

uint64_t ParseWithPieces(const ReadableFile& file, SentencePiece& tokenizer, TokenSink& sink,
                         const Context& context) {
  sink.ExpectUpTo(tokenizer.largest_id());
  std::string unfinished;
  const uint64_t crc = ReadText(file, context.progress, [&](std::string_view part) {
    // `end` is 0 if the part has no space or line end.
    const size_t end = part.find_last_of(" \n") + 1;
    if (end > 0) {
      sink.Add(tokenizer.Encode(unfinished.append(part.substr(0, end))));
      unfinished.clear();
    }
    unfinished += part.substr(end);
  });
  sink.Add(tokenizer.Encode(unfinished));
  return crc;
}

}  // namespace

Encoding ChooseEncoding(const ReadableFile& file, const DatasetOptions& options,
                        const Context& context) {
  const std::string start = ReadTextStart(file);
  if (options.task.kind == Task::Kind::kMaskedResidues) {
    return {"fasta", [&](TokenSink& sink) { return ParseFasta(file, sink, context); }};
  }
  const bool has_pairs =
      options.task.kind == Task::Kind::kSourceToTarget && HoldsPairs(file.path(), start);
  if (!has_pairs) RequirePlainText(file);
  const TokenizerFile& tokenizer = TokenizerFor(options);
  if (options.task.kind == Task::Kind::kNextToken) {
    return {"bpe", [&](TokenSink& sink) { return ParseWithBpe(file, tokenizer, sink, context); }};
  }
  // The encoding's name includes the vocabulary's size, since that may decide the sentinels' ids.
  return {fmt::format("{} {}", has_pairs ? "pairs" : "pieces", options.vocab_size),
          [&, has_pairs](TokenSink& sink) {
            SentencePiece pieces(tokenizer, options.vocab_size);
            return has_pairs ? ParsePairs(file, pieces, sink, context)
                             : ParseWithPieces(file, pieces, sink, context);
          }};
}

std::vector<int32_t> SentinelsOf(const DatasetOptions& options) {
  std::vector<int32_t> ids;
  try {
    if (options.tokenizer) {
      ids = SentencePiece(*options.tokenizer, options.vocab_size).sentinels();
      std::erase_if(ids, [&](int32_t id) { return id < 0 || id >= options.vocab_size; });
      return ids;
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported) throw;
  }
  // T5's own vocabulary has 28 unused rows after the sentinels.
  const int64_t end = options.vocab_size == 32128 ? 32100 : options.vocab_size;
  for (int64_t id = end - 1; id >= std::max<int64_t>(end - 100, 0); --id)
    ids.push_back(static_cast<int32_t>(id));
  return ids;
}

}  // namespace shardkeep::train
