#include "convert/precision/weight_cast.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/naming.h"
#include "convert/hf/config.h"
#include "convert/names.h"
#include "convert/transform/cast.h"
#include "convert/transform/derivation.h"

namespace shardkeep {
namespace {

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

}  // namespace

SourcePtr WithConfigSaying(SourcePtr source, DType dtype) {
  const std::optional<std::string> config = ReadConfigText(*source);
  if (!config) return source;
  Derivation derivation(std::move(source));
  derivation.SetBytes(std::string(kConfigObject), WithConfigDType(*config, dtype));
  return std::move(derivation).Finish();
}

SourcePtr WithWeightsCast(SourcePtr source, DType dtype, const std::vector<std::string>& keep,
                          Context context) {
  context.communicator = nullptr;  // Only the rank that meets an overflow knows of it.
  const auto is_weight = [&](const TensorInfo& tensor) {
    return !IsOptimizerState(tensor.name) && !MatchesAnyGlob(keep, tensor.name);
  };
  source = Cast(std::move(source), dtype, is_weight, [context](const TensorInfo& tensor) {
    context.Note(
        fmt::format("warning: tensor {} has values too large for {}, which became infinite.",
                    Quoted(tensor.name), DTypeName(tensor.dtype)));
  });
  if (ReadConfigText(*source)) CheckNotQuantized(*source);
  return WithConfigSaying(std::move(source), dtype);
}

}  // namespace shardkeep
