#include "convert/translate/vocabulary.h"

#include <algorithm>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/model/small_reads.h"
#include "convert/model/vocabulary_size.h"
#include "convert/translate/arguments.h"

namespace shardkeep {
namespace {

// Returns whether Megatron, with these `args`, could have padded a vocabulary of `tokens` to
// `rows`.
bool IsPaddedTo(int64_t tokens, int64_t rows, const Variables& args) {
  if (CountIn(Evaluate("vocab_size", args)) == tokens && !Holds("vocab_extra_ids", args) &&
      args.contains("make_vocab_size_divisible_by")) {
    return true;
  }
  const std::optional<int64_t> unit =
      CountIn(Evaluate("make_vocab_size_divisible_by * (tensor_model_parallel_size or 1)", args));
  if (unit) return rows - tokens < *unit;
  // The default unit is 128 for each tensor-parallel rank.
  for (int64_t tp = 1; tp <= 64; tp *= 2) {
    if (RoundUp(tokens, 128 * tp) == rows) return true;
  }
  return rows - tokens < 128;
}

}  // namespace

int64_t TokensOf(const Source& source, const Variables& args, std::optional<int64_t> configured,
                 const Context& context) {
  const std::optional<int64_t> stored = CountIn(WithDerived(args).at("true_vocab_size"));
  const std::optional<int64_t> rows = CountIn(Evaluate("padded_vocab_size", args));
  if (!rows || !source.FindTensor(kWordEmbeddings))
    return configured.value_or(stored.value_or(rows.value_or(0)));
  const TokenizerSize tokenizer = ReadTokenizerSize(source);
  if (tokenizer.tokens > *rows) {
    Fail(ErrorKind::kInvalidArgument, {{"To give its directory", {Set(Option::kConfig)}}},
         "{}: the tokenizer has {}, but the embedding has only {}, so vocab_size cannot fit both. "
         "The tokenizer must be the one that the job used.",
         source.path(), Counted(tokenizer.tokens, "token"), Counted(*rows, "row"));
  }
  if (configured > rows) configured.reset();
  const int64_t tokens = std::max({stored.value_or(0), configured.value_or(0), tokenizer.tokens});
  if (stored || tokens == *rows) return tokens;
  if ((configured || tokenizer.is_exact) && IsPaddedTo(tokens, *rows, args)) return tokens;
  context.Note(fmt::format("nothing tells for certain which of the embedding's {} are tokens, so "
                           "the vocabulary keeps its padding, as it has in Megatron.",
                           Counted(*rows, "row")),
               {{"To trim it by the job's configuration and tokenizer", {Set(Option::kConfig)}}});
  return *rows;
}

}  // namespace shardkeep
