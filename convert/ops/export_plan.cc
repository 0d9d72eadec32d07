#include "convert/ops/export_plan.h"

#include <set>
#include <utility>

#include <fmt/core.h>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/path.h"
#include "convert/containers/metadata.h"
#include "convert/formats/table.h"
#include "convert/ops/carried_files.h"
#include "convert/side_files/names.h"
#include "convert/target/target.h"

namespace shardkeep {
namespace {

// Removes from `contents` what a format with these `traits` cannot hold, and tells the user of it.
void NoteLosses(Contents& contents, const FormatTraits& traits, const Context& context) {
  std::vector<std::string> objects;
  std::erase_if(contents.objects, [&](const ObjectInfo& object) {
    const bool is_kept = traits.objects == ObjectSupport::kAll ||
                         (traits.objects == ObjectSupport::kFiles && IsSideFile(object));
    if (!is_kept) objects.push_back(object.name);
    return !is_kept;
  });
  std::vector<std::string> annotated;
  std::vector<std::string> aliases;
  for (TensorInfo& tensor : contents.tensors) {
    if (!traits.holds_attributes && !std::exchange(tensor.attributes, {}).empty())
      annotated.push_back(tensor.name);
    if (!traits.holds_aliases && std::exchange(tensor.alias_of, {})) aliases.push_back(tensor.name);
    tensor.cut.reset();
  }
  const auto note = [&](std::string_view what, const std::vector<std::string>& names) {
    if (names.empty()) return;
    context.Note(
        fmt::format("the {} format cannot hold {}: {}", traits.name, what, QuotedList(names)));
  };
  note("these objects, so they are left out", objects);
  note("attributes, so these tensors lose theirs", annotated);
  note("aliases, so these become copies", aliases);
}

void NoteLostMetadata(const Source& source, const FormatTraits& traits, const Context& context) {
  if (traits.holds_metadata) return;
  std::vector<std::string> keys;
  for (const auto& [key, text] : AuthorsMetadata(source)) keys.push_back(key);
  if (keys.empty()) return;
  context.Note(fmt::format("the {} format cannot hold metadata, so these keys are left out: {}",
                           traits.name, QuotedList(keys)));
}

// Throws Error (kInvalidArgument) if two of `files` have the same path, or if the path of one is a
// directory on the way to another. That can happen because the names of objects are free text.
void RequireValidPaths(const Source& source, std::span<const ExportFile> files) {
  std::set<std::string> names;
  const auto refuse = [&](const std::string& name) {
    Fail(ErrorKind::kInvalidArgument,
         {{"To leave out one of the objects whose names start with 'files/'",
           {Set(Option::kExclude)}}},
         "{}: two entries of the export would both be named {}.", source.path(), Quoted(name));
  };
  for (const ExportFile& file : files) {
    // A format may name its files after tensors, whose names come from the input.
    if (file.name.empty() || !StaysInside(file.name)) {
      Fail(ErrorKind::kInvalidArgument, {{"To change the tensor's name", {Set(Option::kRename)}}},
           "{}: the export would have a file named {}, which leads out of its directory.",
           source.path(), Quoted(file.name));
    }
    if (!names.insert(file.name).second) refuse(file.name);
  }
  for (const ExportFile& file : files) {
    for (std::string outer = ParentPath(file.name); outer != "."; outer = ParentPath(outer)) {
      if (names.contains(outer)) refuse(outer);
    }
  }
}

}  // namespace

ExportPlan PlanExport(Format format, const ExportRequest& request, ConvertReport& report) {
  const FormatTraits& traits = TraitsOf(format);
  const Source& source = *request.source;
  if (traits.objects == ObjectSupport::kNone) RequireRoomForModules(source, request.options);
  ExportPlan plan = DriverOf(format).Plan(request);
  report.contents = source.contents();
  if (traits.is_native) {
    report.contents.tensors = request.cuts.catalog.tensors;
    report.files = plan.shards;
    return plan;
  }
  if (traits.is_single_file) plan.files.at(0).name = kStagedFileName;
  RequireValidPaths(source, plan.files);
  NoteLostMetadata(source, traits, request.context);
  NoteLosses(report.contents, traits, request.context);
  for (const ExportFile& file : plan.files)
    report.files.push_back(
        {traits.is_single_file ? BaseName(request.path) : file.name, file.size_bytes});
  return plan;
}

}  // namespace shardkeep
