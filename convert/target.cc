#include "convert/target.h"

#include <algorithm>
#include <optional>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/format/file_names.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/io/stage.h"
#include "ckpt/native/commit.h"
#include "ckpt/native/manifest_file.h"
#include "ckpt/native/removal.h"
#include "convert/dcp/dcp_source.h"
#include "convert/deepspeed/deepspeed.h"
#include "convert/hdf5/hdf5.h"
#include "convert/hf/config.h"
#include "convert/hf/file_names.h"
#include "convert/hf/hf_directory.h"
#include "convert/megatron/megatron.h"
#include "convert/recognize.h"
#include "convert/torch/torch_file.h"

namespace shardkeep {
namespace {

using Action = Target::Action;

[[noreturn]] void Refuse(const std::string& path, std::string_view problem) {
  Fail(ErrorKind::kAlreadyExists, "{}: {}", path, problem);
}

void RequireOverwrite(const Target& target) {
  if (!target.overwrite)
    Refuse(target.path, "this exists already. Choose another path, or add --overwrite.");
}

bool HasFormat(const ReadableFile& file, Format format) {
  if (format == Format::kHdf5) return IsHdf5File(file);
  const std::string start = ReadStart(file, kKiB);
  if (format == Format::kSafetensors) return LooksLikeSafetensors(start);
  // Not any zip archive: torch.save puts its pickle first.
  return LooksLikeTorchFile(start) &&
         (!start.starts_with("PK") || start.find("/data.pkl") != start.npos);
}

void CheckFile(FileSystem& fs, const Target& target, const FileInfo& info, Format format) {
  RequireOverwrite(target);
  if (!IsSingleFile(format)) {
    Refuse(target.path,
           "this is a file, and the new checkpoint is a directory. Choose another path.");
  }
  if (!info.is_file() ||
      (info.size_bytes > 0 && !HasFormat(*fs.OpenForRead(target.path), format))) {
    Refuse(
        target.path,
        fmt::format(
            "this is no {} file, and --overwrite replaces only a checkpoint. Choose another path.",
            FormatName(format)));
  }
}

// The files of the Hugging Face checkpoint at `path` that `incoming` takes the place of. Weights
// under the usual names go in any case.
std::set<std::string> ReplacedHfFiles(const std::string& path,
                                      const std::vector<std::string>& names, const Source& incoming,
                                      const Context& context) {
  FileSystem& fs = context.fs();
  const auto has = [&](std::string_view name) { return std::ranges::count(names, name) > 0; };
  const bool in_place = incoming.contents().format == FormatName(Format::kHf) &&
                        fs.RealPath(incoming.path()) == fs.RealPath(path);
  if (has(kHfWeightsName) && has(kHfIndexName) && in_place) {
    Refuse(path,
           "there are two sets of weights here, and converting one in place would delete the "
           "other. Remove whichever is stale first.");
  }
  std::set<std::string> files;
  std::optional<ModelConfig> old_config;
  try {
    const SourcePtr old =
        OpenHfDirectory(path, {.file_system = &fs, .on_note = [](const std::string&) {}});
    const std::vector<StoredFile>& old_files = old->contents().files;
    // "model.old.safetensors" may as well be a backup, and is in nobody's way.
    const bool spared =
        !in_place && std::ranges::any_of(old_files, IsHfVariantName, &StoredFile::path);
    for (const StoredFile& file : old_files) {
      if (!spared && !IsHfCompanionName(file.path)) files.insert(file.path);
    }
    old_config = ReadModelConfig(*old);
  } catch (const Error& error) {
    // A damaged checkpoint can be replaced too, as far as its files have the usual names.
    // Of several variants, none is the checkpoint.
    if (error.kind() != ErrorKind::kCorrupt && error.kind() != ErrorKind::kInvalidArgument) throw;
  }
  // New weights for the same model keep its tokenizer; another model must not inherit it.
  std::optional<ModelConfig> new_config = old_config ? ReadModelConfig(incoming) : std::nullopt;
  const bool other_model =
      new_config && (old_config->model_type != new_config->model_type ||
                     old_config->sizes["vocab_size"] != new_config->sizes["vocab_size"]);
  std::vector<std::string> unmatched;
  for (const std::string& name : names) {
    if (!IsHfCompanionName(name)) continue;
    const bool has_successor = incoming.FindObject(std::string(kFilePrefix) + name).has_value();
    if (has_successor || other_model) files.insert(name);
    if (!has_successor) unmatched.push_back(name);
  }
  if (!unmatched.empty()) {
    context.Note(fmt::format(
        "{}: the new checkpoint has no such files, and {}: {}", path,
        other_model ? "another model_type or vocab_size, so these are deleted with the old one"
                    : "these stay",
        QuotedList(unmatched)));
  }
  return files;
}

// The entries of a DCP, Megatron or DeepSpeed directory that the new `files` take the place of.
// Other steps of a run stay.
void AddReplacedSteps(Target& target, Format format, const std::vector<std::string>& names,
                      std::span<const ExportFile> files, FileSystem& fs) {
  const bool is_megatron = IsMegatronDirectory(fs, target.path);
  const bool is_deepspeed = IsDeepSpeedDirectory(fs, target.path);
  if ((is_megatron && (format == Format::kDcp || format == Format::kDeepSpeedUniversal)) ||
      (is_deepspeed && format == Format::kDcp)) {
    Refuse(target.path,
           fmt::format("{}'s checkpoint here would hide the new one. Choose another path.",
                       is_megatron ? "Megatron" : "DeepSpeed"));
  }
  const bool is_dcp = !is_megatron && IsDcpDirectory(fs, target.path);
  for (const std::string& name : names) {
    if (is_dcp && (IsDcpFileName(name) || name == kLightningStateName))
      target.replaced.insert(name);
  }
  const bool is_same_kind = (is_megatron && format == Format::kMegatron) ||
                            (is_deepspeed && format == Format::kDeepSpeedUniversal);
  for (const ExportFile& file : files) {
    if (is_same_kind || (is_dcp && IsHfCompanionName(file.name)))
      target.replaced.insert(file.name.substr(0, file.name.find('/')));
  }
}

void ExamineDirectory(Target& target, Format format, const Source& incoming,
                      std::span<const ExportFile> files, const Context& context) {
  FileSystem& fs = context.fs();
  if (IsSingleFile(format)) {
    Refuse(
        target.path,
        fmt::format("this is a directory, and {} is one file. Give a file's name{}.",
                    FormatName(format), format == Format::kSafetensors ? ", or use --to hf" : ""));
  }
  const std::vector<std::string> names = fs.List(target.path);
  if (names.empty()) return;
  if (!IsUnfinishedSave(fs, target.path) || !std::ranges::all_of(names, IsNativeFileName)) {
    RequireOverwrite(target);
  }
  const bool is_native = HasNativeFiles(fs, target.path);
  if (!is_native) CheckNotRunDirectory(target.path, names);
  if (ResolveHubFolder(fs, target.path) != target.path) {
    Refuse(target.path, "this is a folder of the Hugging Face cache. Write somewhere else.");
  }
  if (IsHubSnapshot(fs, target.path)) {
    context.Note(
        fmt::format("warning: {} is in the Hugging Face cache, so programs that load that "
                    "model by name will get the new files. Delete it to undo that.",
                    target.path));
  }
  const bool is_hf = IsHfDirectory(fs, target.path);
  if (target.overwrite) AddReplacedSteps(target, format, names, files, fs);
  if (format == Format::kShardkeep && (is_native || (!is_hf && target.replaced.empty()))) return;

  // An unfinished save. It may still commit, and an exchange would then drop it unasked.
  if (!target.overwrite) return;

  target.action = Action::kReplaceDirectory;
  if (is_hf) target.replaced.merge(ReplacedHfFiles(target.path, names, incoming, context));
  target.has_foreign_manifest = !is_native && std::ranges::count(names, kManifestName) > 0;
}

void PublishOverDebris(Stage& stage, const std::string& path, FileSystem& fs) {
  try {
    if (HasNativeFiles(fs, path) && IsUnfinishedSave(fs, path))
      RemoveSaves(fs, path, Removal::kDebris);
    stage.PublishDirectory();
  } catch (const Error& error) {
    // A save that is stopped removes the directory that it made.
    if (error.kind() != ErrorKind::kNotFound || fs.StatLink(path)) throw;
    stage.PublishDirectory();
  }
}

void Publish(Stage& stage, const Target& target, FileSystem& fs) {
  if (target.action == Action::kPublishFile) {
    stage.PublishFile(kStagedFileName, target.overwrite);
  } else if (target.action == Action::kPublishDirectory) {
    PublishOverDebris(stage, target.path, fs);
  } else {
    // Weights are judged only now: another job may have put some there since the target was
    // examined.
    stage.ReplaceDirectory([&](const std::string& name) {
      if (name == kManifestName) return !target.has_foreign_manifest;
      return target.replaced.contains(name) || IsHfWeightsName(name) || IsNativeFileName(name);
    });
  }
}

}  // namespace

Target ExamineTarget(const std::string& path, Format format, bool overwrite, const Source& incoming,
                     const Context& context, std::span<const ExportFile> files) {
  FileSystem& fs = context.fs();
  if (path.empty()) Fail(ErrorKind::kInvalidArgument, "the path to write to is empty.");
  Target target{path, overwrite};
  if (format != Format::kShardkeep) {
    target.action = IsSingleFile(format) ? Action::kPublishFile : Action::kPublishDirectory;
  }

  const std::optional<FileInfo> info = fs.Stat(path);
  if (!info) {
    if (fs.StatLink(path))
      Refuse(path, "this is a link to nothing. Remove it, or choose another path.");
  } else if (info->is_directory()) {
    ExamineDirectory(target, format, incoming, files, context);
    if (target.action != Action::kSaveInPlace && fs.RealPath(path) == fs.RealPath(".")) {
      context.Note(
          "this replaces the current directory. Run 'cd .' afterwards to see the new one.");
    }
  } else {
    CheckFile(fs, target, *info, format);
  }
  return target;
}

void WriteThroughStage(const Target& target, const Context& context,
                       const std::function<void(const std::string&)>& write) {
  const Group group = context.group();
  std::unique_ptr<Stage> stage;
  try {
    write(group.OnRoot([&] {
      stage = std::make_unique<Stage>(context.fs(), target.path);
      if (target.action == Action::kReplaceDirectory) stage->CheckCanReplaceDirectory();
      return stage->directory();
    }));
    group.OnRoot([&] {
      Publish(*stage, target, context.fs());
      return "";
    });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound) throw;
    group.OnRoot([&] {
      if (stage) stage->CheckNotTakenOver();
      return "";
    });
    throw;
  }
}

}  // namespace shardkeep
