// Changes to a model that keeps Megatron's names: padding its vocabulary anew, and recording a
// cast. Each updates the stored arguments to match.
#include <algorithm>
#include <set>
#include <utility>

#include "convert/containers/pickle/python.h"
#include "convert/model/megatron/arguments.h"
#include "convert/model/megatron/state.h"
#include "convert/model/model_view.h"
#include "convert/model/vocabulary_size.h"
#include "convert/translate/arguments.h"
#include "convert/translate/links.h"
#include "convert/translate/translate.h"

namespace shardkeep {
namespace {

std::set<std::string> PaddedKeys() {
  std::set<std::string> keys;
  for (const Rules& rules : BuiltinRules()) {
    for (const WeightRule& rule : rules.megatron.weights) {
      if (rule.is_padded) keys.insert(rule.names.begin(), rule.names.end());
    }
  }
  return keys;
}

// Changes each padded tensor that has `rows` rows, and its optimizer state, to have `new_rows`.
// Added rows repeat the last one.
void Repad(Derivation& derivation, int64_t rows, int64_t new_rows, const Context& context) {
  const Source& source = *derivation.base;
  const ModelView view(source);
  const ModelWeights weights = view.Weights();
  const SlotTable table = view.Slots(weights, view.Optimizer(weights, context));
  std::vector<Link::Band> list = {{0, 0, std::min(rows, new_rows)}};
  if (new_rows > rows) list.push_back({rows - 1, rows, new_rows - rows, true});
  const auto bands = std::make_shared<const std::vector<Link::Band>>(std::move(list));
  std::vector<Link> links;
  for (const std::string& key : PaddedKeys()) {
    const std::optional<size_t> index = source.FindTensor(key);
    if (!index) continue;
    const Link::End end{key, source.tensors()[*index].shape};
    if (end.shape.empty() || end.shape[0] != rows) continue;
    links.push_back({end, end, bands});
    links.back().to.shape[0] = new_rows;
    for (const auto& slot : table.slots) {
      if (slot.contains(key)) derivation.Take(source.tensors()[slot.at(key)].name);
    }
  }
  // Megatron's plain optimizer names master weights differently from the distributed one, so each
  // tensor keeps the name that it had.
  const auto same_name = [&](Slot slot, std::string_view key) {
    const auto found = table[slot].find(std::string(key));
    return found != table[slot].end() ? source.tensors()[found->second].name : std::string();
  };
  AddLinked(links, table, same_name, derivation);
}

}  // namespace

SourcePtr WithVocabularyFor(SourcePtr source, int64_t tp, const Context& context) {
  std::optional<Variables> args = ReadArgs(*source);
  if (!args || !args->contains("make_vocab_size_divisible_by") ||
      !source->FindTensor(kWordEmbeddings) ||
      AreEqual(Evaluate("tensor_model_parallel_size", *args), tp)) {
    return source;
  }
  const Variables variables = WithDerived(WithFactsOf(*source, *args));
  const int64_t rows = SizeOf("padded_vocab_size", variables, 1 << 30, source->path());
  // If it is not known which rows are padding, all count as tokens, so that none is dropped.
  const int64_t tokens =
      std::max(SizeOf("true_vocab_size or padded_vocab_size", variables, rows, source->path()),
               std::min(rows, ReadTokenizerSize(*source).tokens));
  const int64_t new_rows = PaddedVocabulary(tokens, variables, tp, source->path());
  if (new_rows == rows) return source;
  Derivation derivation(NameOptimizerBuckets(std::move(source), context));
  Repad(derivation, rows, new_rows, context);
  (*args)["padded_vocab_size"] = new_rows;
  // A vocab_size that was in doubt is cleared. With a larger tp, it could otherwise pass for the
  // true one.
  if (!IsTrue(variables.at("true_vocab_size"))) (*args)["vocab_size"] = Value();
  derivation.SetValue(kArgsObject, ArgsObject(*args));
  return std::move(derivation).Finish();
}

SourcePtr WithDTypeInArgs(SourcePtr source) {
  std::optional<Variables> args = ReadArgs(*source);
  const std::optional<size_t> embedding = source->FindTensor(kWordEmbeddings);
  if (!args || !embedding) return source;
  const DType dtype = source->tensors()[*embedding].dtype;
  const std::optional<std::string_view> name = TorchDTypeName(dtype);
  if (!name || DTypeOf(&(*args)["params_dtype"]) == dtype) return source;
  if (args->contains(kSettingsArgument)) (*args)[megatron::kOutdatedArgument] = true;
  (*args)["bf16"] = dtype == DType::kBF16;
  (*args)["fp16"] = dtype == DType::kF16;
  (*args)["params_dtype"] = Global(std::string(*name));
  Derivation derivation(std::move(source));
  derivation.SetValue(kArgsObject, ArgsObject(*args));
  return std::move(derivation).Finish();
}

}  // namespace shardkeep
