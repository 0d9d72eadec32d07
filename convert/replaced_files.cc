#include "convert/replaced_files.h"

#include <algorithm>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/native/manifest_file.h"
#include "convert/companion_search.h"
#include "convert/dcp/dcp_source.h"
#include "convert/deepspeed/deepspeed.h"
#include "convert/deepspeed/tag.h"
#include "convert/hf/file_names.h"
#include "convert/hf/hf_directory.h"
#include "convert/megatron/megatron.h"
#include "convert/replaced_companions.h"

namespace shardkeep {
namespace {

// The Hugging Face weights at `path` that `incoming` takes the place of. Those
// under the usual names go in any case.
std::set<std::string> ReplacedHfFiles(const std::string& path,
                                      const std::vector<std::string>& names, const Source& incoming,
                                      const Context& context) {
  FileSystem& fs = context.fs();
  const auto has = [&](std::string_view name) { return std::ranges::count(names, name) > 0; };
  const bool in_place = incoming.contents().format == FormatName(Format::kHf) &&
                        fs.RealPath(incoming.path()) == fs.RealPath(path);
  if (has(kHfWeightsName) && has(kHfIndexName) && in_place) {
    Fail(ErrorKind::kAlreadyExists,
         "{}: there are two sets of weights here, and converting one in place would delete the "
         "other. Remove whichever is stale first.",
         path);
  }
  std::set<std::string> files;
  try {
    const SourcePtr old =
        OpenHfDirectory(path, {.file_system = &fs, .on_note = [](const std::string&) {}});
    const std::vector<StoredFile>& old_files = old->contents().files;
    // "model.old.safetensors" may as well be a backup, and is in nobody's way.
    const bool spared =
        !in_place && std::ranges::any_of(old_files, IsHfVariantName, &StoredFile::path);
    for (const StoredFile& file : old_files) {
      if (!spared && !old->FindObject(std::string(kFilePrefix) + file.path))
        files.insert(file.path);
    }
  } catch (const Error& error) {
    // A damaged checkpoint can be replaced too, as far as its files have the usual names.
    // Of several variants, none is the checkpoint.
    if (error.kind() != ErrorKind::kCorrupt && error.kind() != ErrorKind::kInvalidArgument) throw;
  }
  return files;
}

// Adds the files of a distributed checkpoint, and returns whether there is one to replace. Beside a
// checkpoint that is read before it, it is in the way only of another.
bool AddReplacedDcpFiles(Target& target, Format format, const std::vector<std::string>& names,
                         FileSystem& fs) {
  const bool is_hidden = IsHfDirectory(fs, target.path) || HasNativeFiles(fs, target.path) ||
                         IsMegatronDirectory(fs, target.path) ||
                         IsDeepSpeedDirectory(fs, target.path);
  const bool has_data = std::ranges::any_of(names, IsDcpDataName);
  if (!has_data || (is_hidden && format != Format::kDcp)) return false;
  for (const std::string& name : names) {
    if (IsDcpFileName(name) || name == kLightningStateName) target.replaced.insert(name);
  }
  return !is_hidden;
}

// Adds to `others` the files at or below `name` in `directory` that are not `expected`.
void FindUnexpected(FileSystem& fs, const std::string& directory, const std::string& name,
                    const std::set<std::string>& expected, std::vector<std::string>& others) {
  const std::string path = JoinPath(directory, name);
  if (!fs.StatLink(path).value_or(FileInfo()).is_directory()) {
    if (!expected.contains(name)) others.push_back(name);
    return;
  }
  for (const std::string& inner : fs.List(path))
    FindUnexpected(fs, directory, JoinPath(name, inner), expected, others);
}

// A step's directory is replaced whole.
void CheckOnlyCheckpointFiles(const Target& target, const std::string& step, const Source& incoming,
                              std::span<const ExportFile> files, const Context& context) {
  FileSystem& fs = context.fs();
  const std::string path = JoinPath(target.path, step);
  std::set<std::string> expected = SupersededCompanions(
      path, FindCompanions(fs, path, DirectoryKind::kCheckpoint), incoming, context);
  for (const ExportFile& file : files) {
    if (file.name.starts_with(step + '/')) expected.insert(file.name.substr(step.size() + 1));
  }
  std::vector<std::string> others;
  for (const std::string& name : fs.List(path)) {
    const bool is_checkpoints = IsDcpFileName(name) || name.starts_with("mp_rank_") ||
                                name.ends_with("_states.pt") || name == deepspeed::kUniversalFolder;
    if (!is_checkpoints) FindUnexpected(fs, path, name, expected, others);
  }
  if (others.empty()) return;
  Fail(ErrorKind::kAlreadyExists,
       "{}: this step would be replaced, and with it what is no part of a checkpoint: {}. Move "
       "that away, or choose another path.",
       path, QuotedList(others));
}

// Adds the entries of a Megatron or DeepSpeed run that the new `files` take the place of, and
// returns whether the target is such a run. Its other steps stay.
bool AddReplacedStep(Target& target, Format format, const Source& incoming,
                     std::span<const ExportFile> files, const Context& context) {
  FileSystem& fs = context.fs();
  const bool is_megatron = format == Format::kMegatron && IsMegatronDirectory(fs, target.path);
  const bool is_deepspeed =
      format == Format::kDeepSpeedUniversal && IsDeepSpeedDirectory(fs, target.path);
  if (!is_megatron && !is_deepspeed) return false;
  if (is_megatron ? IsMegatronIteration(fs, target.path) : IsDeepSpeedTag(fs, target.path)) {
    Fail(ErrorKind::kAlreadyExists,
         "{}: this is one step of a run, and the export is a run itself. Give the run's directory, "
         "or another path.",
         target.path);
  }
  std::set<std::string> entries;
  for (const ExportFile& file : files) {
    // DeepSpeed's companions lie beside its steps.
    if (is_deepspeed && IsHfCompanionName(CompanionNameAt(file.name))) continue;
    entries.insert(file.name.substr(0, file.name.find('/')));
  }
  for (const std::string& name : entries) {
    if (IsDirectory(fs, JoinPath(target.path, name)))
      CheckOnlyCheckpointFiles(target, name, incoming, files, context);
  }
  target.replaced.merge(entries);
  return true;
}

// Readers take the first format that they find in a directory.
void CheckNotHidden(const Target& target, Format format, const std::vector<std::string>& names,
                    FileSystem& fs) {
  if (format == Format::kShardkeep || format == Format::kHf) return;
  const auto refuse = [&](std::string_view what) {
    Fail(ErrorKind::kAlreadyExists,
         "{}: {} would stay here, and be read in place of the new checkpoint. Choose another path.",
         target.path, what);
  };
  for (const std::string& name : names) {
    if (!target.replaced.contains(name) && (IsHfPickleName(name) || IsHfVariantName(name)))
      refuse(Quoted(name));
  }
  if (format == Format::kMegatron) return;
  if (IsMegatronDirectory(fs, target.path)) refuse("Megatron's checkpoint");
  if (format == Format::kDcp ? IsDeepSpeedDirectory(fs, target.path)
                             : std::ranges::count(names, deepspeed::kLatestName) > 0)
    refuse("DeepSpeed's checkpoint");
}

}  // namespace

void AddReplacedFiles(Target& target, Format format, const std::vector<std::string>& names,
                      const Source& incoming, std::span<const ExportFile> files,
                      const Context& context) {
  FileSystem& fs = context.fs();
  const bool is_dcp = AddReplacedDcpFiles(target, format, names, fs);
  const bool is_run = AddReplacedStep(target, format, incoming, files, context);
  const bool is_hf = IsHfDirectory(fs, target.path);
  if (is_hf) target.replaced.merge(ReplacedHfFiles(target.path, names, incoming, context));
  CheckNotHidden(target, format, names, fs);
  // These two formats keep their companions elsewhere, and do not read those in the directory.
  const bool reads_companions = format != Format::kShardkeep && format != Format::kMegatron;
  if (!is_hf && !is_dcp && !reads_companions) return;
  const bool holds_model = is_hf || is_dcp || is_run || HasNativeFiles(fs, target.path) ||
                           HasModelConfig(fs, target.path);
  AddReplacedCompanions(target, holds_model, incoming, files, context);
}

}  // namespace shardkeep
