#include "convert/export_plan.h"

#include <numeric>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/path.h"
#include "convert/carried_files.h"
#include "convert/dcp/dcp_export.h"
#include "convert/deepspeed/deepspeed.h"
#include "convert/hdf5/hdf5.h"
#include "convert/hf/hf_export.h"
#include "convert/megatron/megatron.h"
#include "convert/metadata.h"
#include "convert/target.h"
#include "convert/torch/torch_export.h"
#include "convert/translate/job_flags.h"

namespace shardkeep {
namespace {

// The formats that are not judged here note their other losses themselves.
void NoteLosses(Contents& contents, Format format, const Context& context) {
  const bool is_safetensors = format == Format::kSafetensors || format == Format::kHf;
  const bool copies_aliases = is_safetensors || format == Format::kDcp;
  std::vector<std::string> objects;
  std::erase_if(contents.objects, [&](const ObjectInfo& object) {
    if (!is_safetensors || (format == Format::kHf && IsHfCompanion(object))) return false;
    objects.push_back(object.name);
    return true;
  });
  std::vector<std::string> annotated;
  std::vector<std::string> aliases;
  for (TensorInfo& tensor : contents.tensors) {
    if (format != Format::kHdf5 && !std::exchange(tensor.attributes, {}).empty())
      annotated.push_back(tensor.name);
    if (copies_aliases && std::exchange(tensor.alias_of, {})) aliases.push_back(tensor.name);
    tensor.cut.reset();
  }
  const auto note = [&](std::string_view what, const std::vector<std::string>& names) {
    if (names.empty()) return;
    context.Note(fmt::format("the {} format cannot hold {}: {}", FormatName(format), what,
                             QuotedList(names)));
  };
  note("these objects, so they are left out", objects);
  note("attributes, so these tensors lose theirs", annotated);
  note("aliases, so these become copies", aliases);
}

void NoteLostMetadata(const Source& source, Format format, const Context& context) {
  if (format != Format::kDeepSpeedUniversal) return;
  std::vector<std::string> keys;
  for (const auto& [key, text] : AuthorsMetadata(source)) keys.push_back(key);
  if (keys.empty()) return;
  context.Note(fmt::format("the {} format cannot hold metadata, so these keys are left out: {}",
                           FormatName(format), QuotedList(keys)));
}

// The names of objects are free text, so one of them may be a directory on the way to another.
void RequireDistinctPaths(const Source& source, std::span<const ExportFile> files) {
  std::set<std::string> names;
  const auto refuse = [&](const std::string& name) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: two entries of the export would both be named {}. Leave one of the objects that "
         "start with 'files/' out with --exclude.",
         source.path(), Quoted(name));
  };
  for (const ExportFile& file : files) {
    if (!names.insert(file.name).second) refuse(file.name);
  }
  for (const ExportFile& file : files) {
    for (std::string outer = ParentPath(file.name); outer != "."; outer = ParentPath(outer)) {
      if (names.contains(outer)) refuse(outer);
    }
  }
}

std::vector<ExportFile> FilesOf(const SourcePtr& source, Format format, const SavePlan& plan,
                                const ConvertOptions& options, const Context& context) {
  switch (format) {
    case Format::kHf:
      return PlanHfExport(*source, options.max_shard_bytes);
    case Format::kTorch:
      return {TorchExport(kStagedFileName, *source, context)};
    case Format::kDcp:
      return PlanDcpExport(*source, plan, context);
    case Format::kMegatron: {
      MegatronExport planned = PlanMegatronExport(source, options.layout, context);
      NoteJobFlags(*planned.state, context);
      return std::move(planned.files);
    }
    case Format::kDeepSpeedUniversal:
      return PlanUniversalExport(source, context);
    case Format::kHdf5:
      return {Hdf5Export(kStagedFileName, *source)};
    default:
      std::vector<size_t> all(source->tensors().size());
      std::iota(all.begin(), all.end(), 0);
      return {SafetensorsFile(kStagedFileName, *source, std::move(all))};
  }
}

}  // namespace

std::vector<ExportFile> PlanExport(const SourcePtr& source, Format format, const SavePlan& plan,
                                   const ConvertOptions& options, Contents& contents,
                                   const Context& context) {
  RequireRoomForModules(*source, format, options);
  std::vector<ExportFile> files = FilesOf(source, format, plan, options, context);
  RequireDistinctPaths(*source, files);
  NoteLostMetadata(*source, format, context);
  NoteLosses(contents, format, context);
  return files;
}

}  // namespace shardkeep
