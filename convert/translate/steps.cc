#include "convert/translate/steps.h"

#include <algorithm>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/find_rules.h"
#include "convert/hf/hf_weights.h"
#include "convert/megatron/megatron.h"
#include "convert/names.h"
#include "convert/slots.h"
#include "convert/transform/derivation.h"
#include "convert/transform/select.h"
#include "convert/translate/arguments.h"
#include "convert/translate/master_weights.h"
#include "convert/translate/remainders.h"
#include "convert/translate/translate.h"

namespace shardkeep {
namespace {

std::optional<Naming> WantedNaming(Format format, const ConvertOptions& options) {
  if (format == Format::kDeepSpeedUniversal) return options.naming.value_or(Naming::kHf);
  if (format != Format::kHf && format != Format::kMegatron) return options.naming;
  const Naming own = format == Format::kHf ? Naming::kHf : Naming::kMegatron;
  if (options.naming.value_or(own) == own) return own;
  Fail(ErrorKind::kInvalidArgument, "the {} format has its own names. Leave --names out.",
       FormatName(format));
}

bool CutsByRules(const ConvertOptions& options) {
  return options.layout && options.layout->NeedsRules();
}

bool IsFiltered(const ConvertOptions& options) {
  return !options.include.empty() || !options.exclude.empty();
}

[[noreturn]] void FailWithoutTranslation(const Source& source) {
  const std::optional<ModelConfig> config = ReadModelConfig(source);
  Fail(ErrorKind::kInvalidArgument,
       "{}: Megatron's names follow an architecture's rule file, and {}.", source.path(),
       config ? fmt::format("there is none for the model type {}. Give one with --rules",
                            Quoted(config->model_type))
              : "no config.json came with this checkpoint to say which. Give it with --config");
}

SourcePtr WithoutObjects(SourcePtr source) {
  Derivation derivation(std::move(source));
  derivation.objects.clear();
  return std::move(derivation).Finish();
}

SourcePtr NamedLike(const SourcePtr& megatron, const Source& other, const std::string& rules_path,
                    const Context& context) {
  const bool has_state = std::ranges::any_of(other.tensors(), [](const TensorInfo& tensor) {
    return tensor.name.starts_with(TrainingName(Slot::kExpAvg, ""));
  });
  Derivation derivation(has_state ? NameOptimizerBuckets(megatron, context) : megatron);
  if (!has_state) std::erase_if(derivation.left_out, IsOptimizerState);
  derivation.SetBytes(std::string(kConfigObject), ReadConfigText(other).value_or(""));
  const std::optional<Rules> rules = FindRules(other, rules_path, context.fs());
  const Rules* known = rules ? &*rules : nullptr;
  const bool is_bare = ModelWrapper(other, known, IsTrainingState(other)).empty();
  return ToHfNames(std::move(derivation).Finish(), known,
                   {.weights_only = is_bare, .may_be_partial = true}, context);
}

SourcePtr BucketsNamedLike(const SourcePtr& source, const Source& other, const Context& context) {
  const bool has_names = !SortMegatronTensors(other)[Slot::kExpAvg].empty();
  return has_names ? NameOptimizerBuckets(source, context) : source;
}

}  // namespace

bool HasTrainingWrapper(const Source& original, const ConvertOptions& options) {
  return IsTrainingState(original) &&
         std::ranges::count(options.renames, "model.", &PrefixChange::from) == 0;
}

SourcePtr WithStateNamed(SourcePtr source, Format format, const ConvertOptions& options,
                         const Context& context) {
  if (options.master_weights) {
    // Megatron's optimizer asks for masters, whatever the weights are.
    return WithMasterWeights(NameOptimizerBuckets(WithRemaindersJoined(std::move(source)), context),
                             format == Format::kMegatron, context);
  }
  // An export to Megatron names them itself, if its layout changes more than dp. But their keys
  // hold the weights' dtype, and they are proved against the weights as those were saved.
  const bool needs_names =
      format == Format::kMegatron
          ? options.dtype.has_value()
          : format != Format::kHf &&
                (WantedNaming(format, options) == Naming::kHf || CutsByRules(options));
  // Naming can fail, so it is not tried on buckets that are about to be left out.
  const bool names =
      needs_names &&
      std::ranges::any_of(Filter(source, {options.include, options.exclude})->tensors(),
                          IsOptimizerBucket);
  return names ? NameOptimizerBuckets(std::move(source), context) : source;
}

SourcePtr WithRemaindersSettled(const Source& original, SourcePtr filtered, Format format,
                                const ConvertOptions& options, const Context& context) {
  if (RemainderNames(original).empty()) return filtered;
  const size_t kept = RemainderNames(*filtered).size();
  if (format == Format::kHf || kept == 0) {
    if (!options.master_weights &&
        std::ranges::count(filtered->tensors(), DType::kBF16, &TensorInfo::dtype) > 0) {
      context.Note(
          "the weights' remainders are left out, so they have the precision of BF16. Add "
          "--master-weights for their exact FP32 values.");
    }
    return filtered;
  }
  const bool casts = options.dtype.value_or(DType::kBF16) != DType::kBF16;
  if (!casts && format != Format::kDeepSpeedUniversal &&
      WantedNaming(format, options) != Naming::kMegatron) {
    return filtered;
  }
  SourcePtr joined = WithRemaindersJoined(std::move(filtered));
  const std::vector<std::string> stray = RemainderNames(*joined);
  if (stray.size() < kept)
    context.Note("the remainders were joined with their weights to 'optimizer.master.<name>'");
  if (!stray.empty()) {
    context.Note(
        "warning: these remainders mean something only beside the BF16 weights that they were "
        "saved with, and those were not found: " +
        QuotedList(stray));
  }
  return joined;
}

SourcePtr WithArgsOf(const Source& original, SourcePtr filtered, Format format,
                     const ConvertOptions& options) {
  if (!IsFiltered(options) || !HasMegatronNames(original) ||
      (!WantedNaming(format, options) && !CutsByRules(options))) {
    return filtered;
  }
  Derivation derivation(std::move(filtered));
  for (const char* name : {kArgsObject, "iteration"}) {
    if (original.FindObject(name) && !MatchesAnyGlob(options.exclude, name))
      derivation.SetValue(name, original.ReadObject(name));
  }
  return std::move(derivation).Finish();
}

SourcePtr Translated(const Source& original, SourcePtr source, Format format,
                     const ConvertOptions& options, const Context& context) {
  const std::optional<Naming> naming = WantedNaming(format, options);
  if (!naming) return source;
  const bool is_megatron = HasMegatronNames(original) || HasMegatronNames(*source);
  if (is_megatron && naming == Naming::kMegatron)
    return options.layout ? WithVocabularyFor(std::move(source), options.layout->tp, context)
                          : source;
  if (!is_megatron && naming == Naming::kHf) {
    if (options.naming) context.Note("the names are not Megatron's, so --names hf changes nothing");
    return source;
  }
  const std::optional<Rules> rules = FindRules(*source, options.rules_path, context.fs());
  if (is_megatron) {
    return ToHfNames(source, rules ? &*rules : nullptr,
                     {.weights_only = format == Format::kHf,
                      .with_tied_names = format == Format::kDeepSpeedUniversal,
                      .may_be_partial = IsFiltered(options)},
                     context);
  }
  if (!rules) FailWithoutTranslation(*source);
  return ToMegatronNames(source, *rules,
                         {.tp = options.layout.value_or(Layout()).tp,
                          .from_training_state = HasTrainingWrapper(original, options),
                          .may_be_partial = IsFiltered(options)},
                         context);
}

std::pair<SourcePtr, SourcePtr> UnderCommonNames(const SourcePtr& a, const SourcePtr& b,
                                                 const std::string& rules_path,
                                                 const Context& context) {
  const bool a_is_megatron = HasMegatronNames(*a);
  const SourcePtr& megatron = a_is_megatron ? a : b;
  const SourcePtr& other = a_is_megatron ? b : a;
  try {
    if (a_is_megatron && HasMegatronNames(*b))
      return {BucketsNamedLike(a, *b, context), BucketsNamedLike(b, *a, context)};
    if (!HasMegatronNames(*megatron) || !other->FindObject(kConfigObject)) return {a, b};
    std::pair result(WithoutObjects(NamedLike(megatron, *other, rules_path, context)),
                     WithoutObjects(other));
    context.Note(
        fmt::format("{} was translated from Megatron's names, and only tensors are compared",
                    megatron->path()));
    if (!a_is_megatron) std::swap(result.first, result.second);
    return result;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalidArgument && error.kind() != ErrorKind::kUnsupported)
      throw;
    context.Note(fmt::format("the names are compared untranslated: {}", error.what()));
    return {a, b};
  }
}

}  // namespace shardkeep
