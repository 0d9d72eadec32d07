#include "convert/expected/hf_model.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/cast.h"
#include "convert/containers/pickle/python.h"
#include "convert/expected/vocabulary_rows.h"
#include "convert/formats/table.h"
#include "convert/model/quantization.h"
#include "convert/model/small_reads.h"
#include "convert/model/vocabulary_size.h"
#include "convert/transform/derivation.h"

namespace shardkeep {
namespace {

// Returns the dtype that most of the weights' elements have, or nothing if the configuration's
// dtype should stay as it is. This matters because transformers rounds all weights to the
// configured dtype as it loads them.
std::optional<DType> MainDType(const FoundModel& model) {
  const std::vector<TensorInfo>& weights = model.weights->tensors();
  if (model.config.is_quantized || !FindQuantizedWeights(weights).empty()) return std::nullopt;
  std::map<DType, int64_t> elements;
  for (const TensorInfo& weight : weights) {
    // The causal masks that older versions of transformers saved can be larger than all parameters
    // together, so they are not counted.
    const bool is_mask = weight.shape.size() == 4 && weight.name.ends_with(".bias");
    if (IsCastable(weight.dtype) && !weight.alias_of && !is_mask)
      elements[weight.dtype] += ElementCount(weight.shape);
  }
  // If any matrix is F32 and the configuration names no other dtype, it is left alone, so that
  // loading does not round that matrix.
  const auto is_wide = [](const TensorInfo& each) {
    return each.dtype == DType::kF32 && each.shape.size() == 2;
  };
  if (elements.empty() ||
      (!NamesOtherDType(model.config, DType::kF32) && std::ranges::any_of(weights, is_wide))) {
    return std::nullopt;
  }
  return std::ranges::max_element(elements, {}, [](const auto& each) { return each.second; })
      ->first;
}

void RequireRowsForAllTokens(const FoundModel& model, int64_t rows) {
  int64_t needed = ReadTokenizerSize(*model.weights).tokens;
  std::string reason = fmt::format("the tokenizer has {}", Counted(needed, "token"));
  for (const char* key : {"pad_token_id", "bos_token_id", "eos_token_id"}) {
    const int64_t id = std::max(IntOf(model.config.Find(key)).value_or(0),
                                IntOf(FieldOf(model.config.Find("text_config"), key)).value_or(0));
    if (id < needed || id >= ConfiguredVocabulary(model.config)) continue;
    needed = id + 1;
    reason = fmt::format("config.json sets {} to {}", key, id);
  }
  if (needed <= rows) return;
  Fail(ErrorKind::kInvalidArgument, {{"To give those", {Set(Option::kConfig)}}},
       "{}: the embedding has {} rows, but {}. The configuration and the tokenizer must be those "
       "that the model was trained with.",
       model.weights->path(), rows, reason);
}

// Returns whether the configuration ties the head to the embedding although their values differ.
// transformers 5 then unties them, but other loaders would put the embedding in the head's place.
bool HasUntiedHead(const FoundModel& model) {
  const LibraryNames& library = model.library;
  if (!library.ties_weights || library.tied.size() != 1 || library.is_composite) return false;
  const Source& source = *model.weights;
  const auto& [copy, original] = *library.tied.begin();
  const std::optional<size_t> head = source.FindTensor(copy);
  const std::optional<size_t> embedding = source.FindTensor(library.base_prefix + "." + original);
  return head && embedding && !AreSameTensor(source, *head, *embedding);
}

// Edits the configuration of `model` so that it describes the weights.
void FollowWeights(FoundModel& model, const Expectations& expectations,
                   const HfModelOptions& options, std::vector<std::string>& notes) {
  const std::string given = ReadConfigText(*model.weights).value_or("");
  std::string text = given;
  const std::optional<DType> dtype = options.keeps_dtype ? std::nullopt : MainDType(model);
  if (dtype && NamesOtherDType(model.config, *dtype)) {
    text = WithConfigDType(text, *dtype);
    notes.push_back(fmt::format("config.json now names {}, the weights' dtype", DTypeName(*dtype)));
  }
  const std::optional<int64_t> rows = VocabularyRows(model, expectations.reference);
  const int64_t configured = ConfiguredVocabulary(model.config).value_or(0);
  if (rows && *rows != configured) {
    if (*rows < configured) RequireRowsForAllTokens(model, *rows);
    text = WithConfigSetting(text, "vocab_size", std::to_string(*rows));
    // Marian's configuration states the size of the shared vocabulary again for its decoder.
    if (IntOf(model.config.Find("decoder_vocab_size")) == configured)
      text = WithConfigSetting(text, "decoder_vocab_size", std::to_string(*rows));
    notes.push_back(fmt::format(
        "vocab_size in config.json is now {}, as in the weights, and not {}", *rows, configured));
  }
  if (options.is_config_given && HasUntiedHead(model)) {
    text = WithConfigSetting(text, "tie_word_embeddings", "false");
    model.library.ties_weights = false;
    notes.emplace_back("config.json no longer ties the head, which differs from the embedding");
  }
  if (text == given) return;
  model.config = ParseModelConfig(text, model.weights->path());
  Derivation derivation(model.weights);
  derivation.SetBytes(std::string(kConfigObject), std::move(text));
  model.weights = std::move(derivation).Finish();
}

std::optional<ModelFlaw> StrayWeights(const FoundModel& model) {
  if (model.strays.empty()) return std::nullopt;
  return ModelFlaw{
      .name = model.strays[0],
      .problem = fmt::format("the model under {} has no place for what stands beside it: {}",
                             Quoted(model.wrapper), QuotedList(model.strays)),
      .remedies = {{"To export the model without those", {Set(Option::kExclude)}}}};
}

[[noreturn]] void RefuseModel(const std::string& path, const std::vector<ModelFlaw>& flaws) {
  std::string problems;
  std::string advice;
  std::vector<Remedy> remedies = {{"To give another configuration", {Set(Option::kConfig)}}};
  for (const ModelFlaw& flaw : flaws) {
    problems += (problems.empty() ? "" : "; ") + flaw.problem;
    if (!flaw.advice.empty()) advice += " " + flaw.advice;
    remedies.insert(remedies.end(), flaw.remedies.begin(), flaw.remedies.end());
  }
  if (std::ranges::all_of(flaws, &ModelFlaw::is_absence)) {
    remedies.push_back(
        {"To export only a part of a model on purpose", {Set(Option::kAllowIncomplete)}});
  }
  Fail(ErrorKind::kInvalidArgument, std::move(remedies),
       "{}: this is not the model that its configuration describes: {}. Check that the checkpoint "
       "is whole, and that the configuration is the one that it was trained with.{}",
       path, problems, advice);
}

}  // namespace

HfModel ExportableModel(const SourcePtr& source, const Expectations& expectations,
                        const HfModelOptions& options, const Context& context) {
  if (!ReadConfigText(*source)) {
    Fail(ErrorKind::kInvalidArgument,
         {{"To give one", {Set(Option::kConfig)}},
          {"To export without one",
           {Set(Option::kFormat, {std::string(FormatName(PlainTensorFormat()))})}}},
         "{}: no config.json came with this checkpoint, and transformers needs one.",
         source->path());
  }
  FoundModel model = FindModel(source, expectations);
  if (model.weights->tensors().empty())
    Fail(ErrorKind::kInvalidArgument, "{}: there are no model weights to export.", source->path());
  NameOriginalsOfTies(model);
  std::vector<std::string> notes;
  FollowWeights(model, expectations, options, notes);

  WeightCheck check = CheckWeights(model, expectations);
  if (std::optional<ModelFlaw> flaw = StrayWeights(model)) check.flaws.push_back(std::move(*flaw));
  if (options.allow_incomplete) {
    std::erase_if(check.flaws, [&](const ModelFlaw& flaw) {
      if (flaw.is_absence) notes.push_back("the model is incomplete: " + flaw.problem);
      return flaw.is_absence;
    });
  }
  if (!check.flaws.empty()) RefuseModel(source->path(), check.flaws);

  for (const std::string& note : notes) context.Note(note);
  if (!model.optimizer_state.empty())
    context.Note("left out optimizer state: " + QuotedList(model.optimizer_state));
  if (!model.others.empty())
    context.Note("left out tensors that are not the model's: " + QuotedList(model.others));
  Derivation derivation(model.weights);
  for (const std::string& name : check.copies) derivation.Take(name);
  return {std::move(derivation).Finish(), check.unchecked};
}

WeightCheck CheckHfModel(const SourcePtr& source, const Rules* rules) {
  const Expectations expectations{.rules = rules};
  const FoundModel model = FindModel(source, expectations);
  WeightCheck check = CheckWeights(model, expectations);
  const auto wrapped = std::ranges::find_if(
      model.stored_names, [](const auto& names) { return names.first != names.second; });
  // If neither transformers nor a rule file knows the model, any prefix may be the model's own.
  if (wrapped != model.stored_names.end() && (model.library.is_known || rules != nullptr)) {
    check.flaws.push_back(
        {wrapped->second,
         fmt::format("the weights are still wrapped, so transformers would not find {} in {}. "
                     "'shardkeep convert' takes the wrappers off when it writes the {} format",
                     Quoted(wrapped->first), Quoted(wrapped->second), ModelDirectoryFormatName())});
  }
  return check;
}

}  // namespace shardkeep
