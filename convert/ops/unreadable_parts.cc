#include "convert/ops/unreadable_parts.h"

#include <algorithm>
#include <string>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/naming.h"
#include "convert/formats/table.h"
#include "convert/model/deepspeed_state.h"
#include "convert/model/model_view.h"
#include "convert/transform/select.h"

namespace shardkeep {
namespace {

void RefuseUnreadableEntries(const Source& source, const Source& selected, Format format) {
  if (selected.contents().left_out.empty()) return;
  const ModelView view(source);
  const std::string_view separator = TraitsOf(source.contents()).attribute_separator;
  std::vector<std::string> weights;
  std::vector<std::string> state;
  for (const std::string& name : selected.contents().left_out) {
    // An attribute only describes a tensor, and the reader has told the user about it.
    if (!separator.empty() && name.find(separator) != name.npos) continue;
    (view.IsOptimizerState(name) ? state : weights).push_back(name);
  }
  if (!weights.empty()) {
    Fail(ErrorKind::kUnsupported,
         {{"To convert without them", {Set(Option::kExclude, ExactPatterns(weights))}}},
         "{}: the result would lack {}, which cannot be read. Save the checkpoint again with "
         "whole, dense tensors.",
         source.path(), QuotedList(weights));
  }
  if (state.empty() || TraitsOf(format).is_model_directory) return;
  Fail(ErrorKind::kUnsupported,
       {{"To convert without it, or without all of the optimizer state", {Set(Option::kExclude)}}},
       "{}: the optimizer state {} cannot be read, so training could not resume from the result as "
       "it left off.",
       source.path(), QuotedList(state));
}

void RefuseMismatchedMasters(const Source& source, const Source& selected, Format format,
                             const ConvertOptions& options) {
  const Attributes& metadata = source.contents().metadata;
  const auto mismatch = metadata.find(std::string(kMasterMismatchKey));
  if (mismatch == metadata.end() || !TraitsOf(source.contents()).compares_master_weights) return;
  const ModelView view(source);
  const auto is_state = [&](const TensorInfo& each) { return view.IsOptimizerState(each.name); };
  const bool has_both = !TraitsOf(format).is_model_directory &&
                        std::ranges::any_of(selected.tensors(), is_state) &&
                        !std::ranges::all_of(selected.tensors(), is_state);
  if (!has_both && !options.master_weights) return;
  Remedy remedy{"To convert the weights alone, if the job replaced them before it saved",
                {Set(Option::kExclude, {"optimizer.*"})}};
  if (options.master_weights) remedy.changes.push_back(Unset(Option::kMasterWeights));
  Fail(ErrorKind::kInvalidArgument, {remedy},
       "{}: {}. The files may be from different runs, so copy all files of one save again.",
       source.path(), mismatch->second);
}

}  // namespace

void RequireWholeSource(const SourcePtr& source, Format format, const ConvertOptions& options) {
  const SourcePtr selected = Filter(source, {options.include, options.exclude});
  RefuseUnreadableEntries(*source, *selected, format);
  RefuseMismatchedMasters(*source, *selected, format, options);
  const bool holds_a_model = TraitsOf(format).naming.has_value();
  if (holds_a_model && !options.allow_incomplete && HasModelParallelSlices(*source)) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: these are the slices of model-parallel ranks, and the {} format holds whole tensors. "
         "Join them with DeepSpeed's ds_to_universal, and convert its result.",
         source->path(), FormatName(format));
  }
}

}  // namespace shardkeep
