#include "convert/prepare.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "convert/hf/config.h"
#include "convert/hf/file_names.h"
#include "convert/names.h"
#include "convert/slots.h"
#include "convert/transform/cast.h"
#include "convert/transform/derivation.h"
#include "convert/transform/select.h"
#include "convert/translate/steps.h"
#include "convert/translate/translate.h"

namespace shardkeep {
namespace {

SourcePtr WithConfig(SourcePtr source, const std::string& path, FileSystem& fs) {
  Derivation derivation(std::move(source));
  const bool is_directory = IsDirectory(fs, path);
  for (const std::string& name : is_directory ? fs.List(path) : std::vector<std::string>()) {
    if (!IsHfCompanionName(name)) continue;
    derivation.SetBytes(std::string(kFilePrefix) + name,
                        ReadFile(fs, JoinPath(path, name), kMaxCompanionBytes));
  }
  derivation.SetBytes(std::string(kConfigObject), ReadConfigAt(fs, path));
  return std::move(derivation).Finish();
}

SourcePtr Filtered(const SourcePtr& source, const ConvertOptions& options, const Context& context) {
  const Selection selection{options.include, options.exclude, true};
  SourcePtr filtered = Filter(source, selection);
  if (!selection.empty() && filtered->tensors().empty() &&
      std::ranges::all_of(filtered->objects(), IsFileObject)) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: no tensor is left by the patterns {}. 'shardkeep inspect' lists the names.",
         source->path(), QuotedList(options.include.empty() ? options.exclude : options.include));
  }
  for (const auto* patterns : {&options.include, &options.exclude}) {
    for (const std::string& pattern : *patterns) {
      if (!HasMatch(*source, pattern)) context.Note("no name matches " + Quoted(pattern));
    }
  }
  return filtered;
}

// Integers stand for weights there, and the floats beside them are their scales and tables.
void CheckNotQuantized(const Source& source) {
  const auto packed = std::ranges::find_if(source.tensors(), [](const TensorInfo& tensor) {
    return !IsFloat(tensor.dtype) && !IsOptimizerState(tensor.name);
  });
  const bool is_quantized = ReadModelConfig(source).value_or(ModelConfig()).is_quantized ||
                            source.FindObject("files/quantize_config.json") ||
                            source.FindObject("files/hf_quant_config.json");
  if (packed == source.tensors().end() || !is_quantized) return;
  Fail(ErrorKind::kInvalidArgument,
       "{}: the configuration says that the model is quantized, and a cast would round the scales "
       "of tensors such as {}. Convert without --dtype.",
       source.path(), Quoted(packed->name));
}

SourcePtr WithConfigSaying(SourcePtr source, DType dtype) {
  const std::optional<std::string> config = ReadConfigText(*source);
  if (!config) return source;
  Derivation derivation(std::move(source));
  derivation.SetBytes(std::string(kConfigObject), WithConfigDType(*config, dtype));
  return std::move(derivation).Finish();
}

SourcePtr WithWeightsCast(SourcePtr source, DType dtype, Context context) {
  context.communicator = nullptr;  // Only the rank that meets an overflow knows of it.
  const auto is_weight = [](const TensorInfo& tensor) { return !IsOptimizerState(tensor.name); };
  source = Cast(std::move(source), dtype, is_weight, [context](const TensorInfo& tensor) {
    context.Note(
        fmt::format("warning: tensor {} has values too large for {}, which became infinite.",
                    Quoted(tensor.name), DTypeName(tensor.dtype)));
  });
  if (ReadConfigText(*source)) CheckNotQuantized(*source);
  return WithConfigSaying(std::move(source), dtype);
}

}  // namespace

SourcePtr Prepare(const SourcePtr& original, Format format, const ConvertOptions& options,
                  const Context& context) {
  SourcePtr source = Filtered(WithStateNamed(original, format, options, context), options, context);
  source = WithRemaindersSettled(*original, std::move(source), format, options, context);
  source = WithArgsOf(*original, std::move(source), format, options);
  if (!options.config_path.empty())
    source = WithConfig(std::move(source), options.config_path, context.fs());
  for (const PrefixChange& change : options.renames) {
    if (!HasPrefix(*source, change.from))
      context.Note("no name starts with " + Quoted(change.from));
  }
  source =
      Translated(*original, Rename(std::move(source), options.renames), format, options, context);
  if (options.master_weights) source = WithConfigSaying(std::move(source), DType::kF32);
  if (options.dtype) source = WithWeightsCast(std::move(source), *options.dtype, context);
  const bool has_new_dtype = options.master_weights || options.dtype;
  return has_new_dtype && HasMegatronNames(*source) ? WithDTypeInArgs(std::move(source)) : source;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is released.
SourcePtr Prepare(SourcePtr source, const ConvertOptions& options, const Context& context) {
  return Prepare(source, Format::kShardkeep, options, context);
}

}  // namespace shardkeep
