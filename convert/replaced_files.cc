#include "convert/replaced_files.h"

#include <algorithm>
#include <optional>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/native/manifest_file.h"
#include "convert/dcp/dcp_source.h"
#include "convert/deepspeed/deepspeed.h"
#include "convert/deepspeed/tag.h"
#include "convert/hf/config.h"
#include "convert/hf/file_names.h"
#include "convert/hf/hf_directory.h"
#include "convert/megatron/megatron.h"

namespace shardkeep {
namespace {

std::set<std::string> ReplacedCompanions(const std::string& path,
                                         const std::vector<std::string>& names,
                                         std::optional<ModelConfig> old_config,
                                         const Source& incoming, const Context& context) {
  std::set<std::string> files;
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
    Fail(ErrorKind::kAlreadyExists,
         "{}: there are two sets of weights here, and converting one in place would delete the "
         "other. Remove whichever is stale first.",
         path);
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
  files.merge(ReplacedCompanions(path, names, old_config, incoming, context));
  return files;
}

// The files of a distributed checkpoint. Beside a checkpoint that is read before it, it is in the
// way only of another.
void AddReplacedDcpFiles(Target& target, Format format, const std::vector<std::string>& names,
                         const Source& incoming, const Context& context) {
  FileSystem& fs = context.fs();
  const bool is_hidden = IsHfDirectory(fs, target.path) || HasNativeFiles(fs, target.path) ||
                         IsMegatronDirectory(fs, target.path) ||
                         IsDeepSpeedDirectory(fs, target.path);
  const bool has_data = std::ranges::any_of(names, IsDcpDataName);
  if (!has_data || (is_hidden && format != Format::kDcp)) return;
  for (const std::string& name : names) {
    if (IsDcpFileName(name) || name == kLightningStateName) target.replaced.insert(name);
  }
  if (is_hidden) return;
  std::optional<ModelConfig> old_config;
  try {
    old_config = ReadModelConfig(
        *OpenDcp(target.path, {.file_system = &fs, .on_note = [](const std::string&) {}}));
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kIo) throw;
  }
  target.replaced.merge(ReplacedCompanions(target.path, names, old_config, incoming, context));
}

// A step's directory is replaced whole.
void CheckOnlyCheckpointFiles(const Target& target, const std::string& step,
                              std::span<const ExportFile> files, FileSystem& fs) {
  const std::string path = JoinPath(target.path, step);
  std::vector<std::string> others = fs.List(path);
  std::erase_if(others, [&](const std::string& name) {
    return IsDcpFileName(name) || name.starts_with("mp_rank_") || name.ends_with("_states.pt") ||
           name == deepspeed::kUniversalFolder ||
           std::ranges::count(files, JoinPath(step, name), &ExportFile::name) > 0;
  });
  if (others.empty()) return;
  Fail(ErrorKind::kAlreadyExists,
       "{}: this step would be replaced, and with it what is no part of a checkpoint: {}. Move "
       "that away, or choose another path.",
       path, QuotedList(others));
}

// The entries of a Megatron or DeepSpeed run that the new `files` take the place of. Its other
// steps stay.
void AddReplacedStep(Target& target, Format format, std::span<const ExportFile> files,
                     FileSystem& fs) {
  const bool is_megatron = format == Format::kMegatron && IsMegatronDirectory(fs, target.path);
  const bool is_deepspeed =
      format == Format::kDeepSpeedUniversal && IsDeepSpeedDirectory(fs, target.path);
  if (!is_megatron && !is_deepspeed) return;
  if (is_megatron ? IsMegatronIteration(fs, target.path) : IsDeepSpeedTag(fs, target.path)) {
    Fail(ErrorKind::kAlreadyExists,
         "{}: this is one step of a run, and the export is a run itself. Give the run's directory, "
         "or another path.",
         target.path);
  }
  for (const ExportFile& file : files)
    target.replaced.insert(file.name.substr(0, file.name.find('/')));
  for (const std::string& name : target.replaced) {
    if (IsDirectory(fs, JoinPath(target.path, name)))
      CheckOnlyCheckpointFiles(target, name, files, fs);
  }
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
  AddReplacedDcpFiles(target, format, names, incoming, context);
  AddReplacedStep(target, format, files, fs);
  if (IsHfDirectory(fs, target.path))
    target.replaced.merge(ReplacedHfFiles(target.path, names, incoming, context));
  CheckNotHidden(target, format, names, fs);
}

}  // namespace shardkeep
