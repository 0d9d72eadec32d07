#include "convert/unreadable_parts.h"

#include <algorithm>
#include <string>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/deepspeed/deepspeed.h"
#include "convert/model/model_view.h"
#include "convert/transform/select.h"

namespace shardkeep {
namespace {

void RefuseUnreadableEntries(const Source& source, const Source& selected, Format format) {
  if (selected.contents().left_out.empty()) return;
  const ModelView view(source);
  std::vector<std::string> weights;
  std::vector<std::string> state;
  for (const std::string& name : selected.contents().left_out) {
    // An HDF5 attribute only describes a dataset, and the reader has named it.
    if (source.contents().format == FormatName(Format::kHdf5) && name.find('@') != name.npos)
      continue;
    (view.IsOptimizerState(name) ? state : weights).push_back(name);
  }
  if (!weights.empty()) {
    Fail(
        ErrorKind::kUnsupported,
        "{}: the result would lack {}, which cannot be read. Save the checkpoint again with whole, "
        "dense tensors, or convert without these by naming them with --exclude.",
        source.path(), QuotedList(weights));
  }
  if (state.empty() || format == Format::kHf) return;
  Fail(
      ErrorKind::kUnsupported,
      "{}: the optimizer state {} cannot be read, so training could not resume from the result as "
      "it left off. To convert without it, name it or all of the optimizer's state with --exclude.",
      source.path(), QuotedList(state));
}

void RefuseMismatchedMasters(const Source& source, const Source& selected, Format format,
                             const ConvertOptions& options) {
  const std::optional<std::string> mismatch = DeepSpeedMasterMismatch(source);
  if (!mismatch) return;
  const ModelView view(source);
  const auto is_state = [&](const TensorInfo& each) { return view.IsOptimizerState(each.name); };
  const bool has_both = format != Format::kHf &&
                        std::ranges::any_of(selected.tensors(), is_state) &&
                        !std::ranges::all_of(selected.tensors(), is_state);
  if (!has_both && !options.master_weights) return;
  Fail(ErrorKind::kInvalidArgument,
       "{}: {}. The files may be from different runs, so copy all files of one save again. If the "
       "job replaced its weights before it saved, convert those alone, with --exclude "
       "'optimizer.*' and without --master-weights.",
       source.path(), *mismatch);
}

}  // namespace

void RequireWholeSource(const SourcePtr& source, Format format, const ConvertOptions& options) {
  const SourcePtr selected = Filter(source, {options.include, options.exclude});
  RefuseUnreadableEntries(*source, *selected, format);
  RefuseMismatchedMasters(*source, *selected, format, options);
  const bool holds_a_model =
      format == Format::kHf || format == Format::kMegatron || format == Format::kDeepSpeedUniversal;
  if (holds_a_model && !options.allow_incomplete && HasModelParallelSlices(*source)) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: these are the slices of model-parallel ranks, and the {} format holds whole tensors. "
         "Join them with DeepSpeed's ds_to_universal, and convert its result.",
         source->path(), FormatName(format));
  }
}

}  // namespace shardkeep
