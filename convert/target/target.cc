#include "convert/target/target.h"

#include <algorithm>
#include <optional>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/io/staging_directory.h"
#include "ckpt/io/url.h"
#include "ckpt/native/commit.h"
#include "ckpt/native/format/file_names.h"
#include "ckpt/native/manifest_file.h"
#include "ckpt/native/removal.h"
#include "ckpt/native/step_guards.h"
#include "ckpt/run/abandoned_steps.h"
#include "ckpt/run_directory.h"
#include "convert/formats/table.h"
#include "convert/paths/detection.h"
#include "convert/paths/hub_cache.h"
#include "convert/target/replaced_files.h"
#include "convert/target/training_guards.h"

namespace shardkeep {
namespace {

using Action = Target::Action;

[[noreturn]] void Refuse(const std::string& path, std::string_view problem) {
  Fail(ErrorKind::kAlreadyExists, "{}: {}", path, problem);
}

void RequireOverwrite(const Target& target) {
  if (target.overwrite) return;
  Fail(ErrorKind::kAlreadyExists, {{"To replace it", {Set(Option::kOverwrite)}}},
       "{}: this exists already. Choose another path.", target.path);
}

bool HasFormat(FileSystem& fs, const std::string& path, Format format) {
  const std::unique_ptr<ReadableFile> file = fs.OpenForRead(path);
  return DriverOf(format).Probe(FactsOfFile(fs, *file)) == Match::kCheckpoint;
}

void CheckFile(FileSystem& fs, const Target& target, const FileInfo& info, Format format) {
  RequireOverwrite(target);
  if (!TraitsOf(format).is_single_file) {
    Refuse(target.path,
           "this is a file, and the new checkpoint is a directory. Choose another path.");
  }
  if (!info.is_file() || (info.size_bytes > 0 && !HasFormat(fs, target.path, format))) {
    Refuse(
        target.path,
        fmt::format(
            "this is no {} file, and an overwrite replaces only a checkpoint. Choose another path.",
            FormatName(format)));
  }
}

// Throws Error (kAlreadyExists) if an overwrite would delete the source while some of its entries
// could not be read, since those have no other copy.
void CheckNothingIsLost(const Target& target, const Source& incoming, FileSystem& fs) {
  const std::vector<std::string>& names = incoming.contents().left_out;
  if (names.empty() || !target.overwrite) return;
  const std::string source = fs.RealPath(incoming.path());
  const std::string path = fs.RealPath(target.path);
  if (source != path && (ParentPath(source) != path || !target.replaced.contains(BaseName(source))))
    return;
  Fail(ErrorKind::kAlreadyExists, {{"To give it up", {Set(Option::kExclude)}}},
       "{}: converting this in place would destroy what cannot be read: {}. Choose another path.",
       target.path, QuotedList(names));
}

// Returns what the run around `path` says about it, if `path` is named as one of its steps.
std::optional<StepInfo> InspectAsStep(FileSystem& fs, const std::string& path) {
  const std::string plain = PlainPath(path);
  const std::optional<int64_t> step = ParseStepName(BaseName(plain));
  return step ? InspectStep(fs, ParentPath(plain), *step) : std::nullopt;
}

// Throws Error (kAlreadyExists) if the conversion would make an abandoned step one that a job
// resumes from. A run records abandoned steps by their save ids, and a converted checkpoint gets a
// new id.
void CheckNoStepIsRevived(const std::string& path, const Source& incoming, const Context& context) {
  FileSystem& fs = context.fs();
  const std::optional<StepInfo> source = InspectAsStep(fs, incoming.path());
  if (source && source->state == StepState::kAbandoned) {
    if (ParseStepName(BaseName(PlainPath(path)))) {
      Refuse(path, fmt::format("the source {} is an abandoned step, and as a step of a run its "
                               "conversion would be resumed. Choose a name that is not a step's.",
                               source->path));
    }
    context.Note(fmt::format("{}: this step is abandoned: {}", source->path, source->problem));
  }
  const std::optional<StepInfo> target = InspectAsStep(fs, path);
  if (target && target->state == StepState::kAbandoned) {
    Refuse(path,
           "this step is abandoned, and what replaced it would be resumed. Choose another path.");
  }
  if (target && !WithoutMarkers(fs, ParentPath(target->path), target->abandons).empty()) {
    Refuse(path,
           "only this step's manifest says that later steps are abandoned. Choose another "
           "path, or move those steps out of the run first.");
  }
}

void ExamineDirectory(Target& target, Format format, const Source& incoming,
                      std::span<const ExportFile> files, const Context& context) {
  FileSystem& fs = context.fs();
  if (TraitsOf(format).is_single_file) {
    std::vector<Remedy> remedies;
    if (format == PlainTensorFormat())
      remedies.push_back(
          {"To write a model's directory", {Set(Option::kFormat, {ModelDirectoryFormatName()})}});
    Fail(ErrorKind::kAlreadyExists, std::move(remedies),
         "{}: this is a directory, and {} is one file. Give a file's name.", target.path,
         FormatName(format));
  }
  const std::vector<std::string> names = fs.List(target.path);
  if (names.empty()) return;
  const bool is_native = HasNativeFiles(fs, target.path);
  if (!is_native) CheckNotRunDirectory(target.path, names);
  if (!target.overwrite && MayLoseTrainingState(fs, target.path, format, incoming)) {
    Refuse(target.path,
           "this holds a Shardkeep checkpoint, which may be a job's training state. Choose a path "
           "outside it and its run.");
  }
  if (!IsUnfinishedSave(fs, target.path) || !std::ranges::all_of(names, IsNativeFileName)) {
    RequireOverwrite(target);
  }
  if (ResolveHubFolder(fs, target.path) != target.path) {
    Refuse(target.path, "this is a folder of the Hugging Face cache. Write somewhere else.");
  }
  // Without `overwrite`, only an unfinished save gets this far. It may still commit, and exchanging
  // the directory would then drop it unasked. A native checkpoint is replaced by its own commit
  // protocol.
  if (!target.overwrite || (TraitsOf(format).is_native && is_native)) return;

  target.has_foreign_manifest = !is_native && std::ranges::count(names, kManifestName) > 0;
  const bool replaces_checkpoint =
      AddReplacedFiles(target, format, names, incoming, files, context);
  if (TraitsOf(format).is_native && !replaces_checkpoint) return;
  target.action = Action::kReplaceDirectory;
}

// Moves the staging directory to `path`, after removing the files of an unfinished save there.
void PublishOverUnfinishedSave(StagingDirectory& staging, const std::string& path, FileSystem& fs) {
  try {
    if (HasNativeFiles(fs, path) && IsUnfinishedSave(fs, path))
      RemoveSaves(fs, path, Removal::kUncommittedSaves);
    staging.PublishDirectory();
  } catch (const Error& error) {
    // A save that is stopped removes the directory that it made.
    if (error.kind() != ErrorKind::kNotFound || fs.StatLink(path)) throw;
    staging.PublishDirectory();
  }
}

void Publish(StagingDirectory& staging, const Target& target, FileSystem& fs) {
  if (target.action == Action::kPublishFile) {
    staging.PublishFile(kStagedFileName, target.overwrite);
  } else if (target.action == Action::kPublishDirectory) {
    PublishOverUnfinishedSave(staging, target.path, fs);
  } else {
    for (const std::string& name : target.unchanged) fs.Remove(JoinPath(staging.directory(), name));
    // Files of weights are recognized by their names only now, since another job may have put some
    // there after the target was examined.
    const auto is_replaced = [&](const std::string& name) {
      if (target.replaced.contains(name)) return true;
      if (name == kManifestName) return !target.has_foreign_manifest;
      return FindDriverOfEntry(name, EntryKind::kWeights) != nullptr || IsNativeFileName(name);
    };
    staging.ReplaceDirectory(is_replaced, target.merged);
  }
}

}  // namespace

Target ExamineTarget(const std::string& path, Format format, bool overwrite, const Source& incoming,
                     const Context& context, std::span<const ExportFile> files) {
  FileSystem& fs = context.fs();
  if (path.empty()) Fail(ErrorKind::kInvalidArgument, "the path to write to is empty.");
  RefuseUrl(fs, path);
  RefuseLinkToStep(fs, path);
  CheckNoStepIsRevived(path, incoming, context);
  Target target{path, overwrite};
  if (!TraitsOf(format).is_native) {
    target.action =
        TraitsOf(format).is_single_file ? Action::kPublishFile : Action::kPublishDirectory;
  }

  const std::optional<FileInfo> info = fs.Stat(path);
  // In a cached revision of a hub model, only a new subdirectory leaves unchanged what is loaded
  // from there.
  if ((info || TraitsOf(format).is_single_file) && IsInHubSnapshot(fs, path)) {
    Refuse(path,
           "this is in the Hugging Face cache, so every program that loads that model by name "
           "would get the new files. Write somewhere else.");
  }
  if (!info) {
    if (fs.StatLink(path))
      Refuse(path, "this is a link to nothing. Remove it, or choose another path.");
  } else if (info->is_directory()) {
    try {
      ExamineDirectory(target, format, incoming, files, context);
    } catch (const Error&) {
      if (fs.Stat(path).value_or(FileInfo()).inode == info->inode) throw;
      Fail(ErrorKind::kReplaced,
           "{}: another job has just replaced this directory. Export from one job at a time.",
           path);
    }
    if (target.action != Action::kSaveInPlace && fs.RealPath(path) == fs.RealPath(".")) {
      context.Note(
          "this replaces the current directory. Run 'cd .' afterwards to see the new one.");
    }
  } else {
    CheckFile(fs, target, *info, format);
  }
  if (info) CheckNothingIsLost(target, incoming, fs);
  return target;
}

void WriteAndPublish(const Target& target, const Context& context,
                     const std::function<void(const std::string&)>& write) {
  const Group group = context.group();
  std::unique_ptr<StagingDirectory> staging;
  try {
    write(group.OnRoot([&] {
      staging = std::make_unique<StagingDirectory>(context.fs(), target.path);
      if (target.action == Action::kReplaceDirectory) staging->CheckCanReplaceDirectory();
      return staging->directory();
    }));
    group.OnRoot([&] { Publish(*staging, target, context.fs()); });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound) throw;
    group.OnRoot([&] {
      if (staging) staging->CheckNotTakenOver();
    });
    throw;
  }
}

}  // namespace shardkeep
