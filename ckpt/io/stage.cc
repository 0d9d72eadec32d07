#include "ckpt/io/stage.h"

#include <exception>

#include "ckpt/base/fail.h"
#include "ckpt/base/random_id.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"

namespace shardkeep {
namespace {

// A link to a directory is followed. One to a file is replaced, as mv would: in the Hugging Face
// cache, its target is shared with other models.
std::string Resolve(FileSystem& fs, const std::string& target) {
  if (IsDirectory(fs, target)) return fs.RealPath(target);
  return JoinPath(fs.RealPath(ParentPath(target)), BaseName(target));
}

void LinkTree(FileSystem& fs, const std::string& from, const std::string& to) {
  const std::optional<FileInfo> info = fs.StatLink(from);
  if (!info) return;
  if (!info->is_directory()) {
    fs.Link(from, to);
    return;
  }
  fs.CreateDirectories(to);
  for (const std::string& name : fs.List(from)) {
    LinkTree(fs, JoinPath(from, name), JoinPath(to, name));
  }
  fs.CopyPermissions(from, to);
  fs.SyncDirectory(to);
}

// Of the names of all stages for a resolved target.
std::string StagePrefix(const std::string& target) {
  return fmt::format(".shardkeep-stage-{}-", Hex(Crc64(AsBytes(BaseName(target)))));
}

std::string NewStagePath(const std::string& target) {
  return JoinPath(ParentPath(target), StagePrefix(target) + Hex(RandomId()));
}

// What is gone already, or is not ours to touch, is not in our way.
void UnlessOutOfReach(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound && error.kind() != ErrorKind::kPermissionDenied) throw;
  }
}

}  // namespace

void RemoveStages(FileSystem& fs, const std::string& target) {
  const std::string resolved = Resolve(fs, target);
  const std::string parent = ParentPath(resolved);
  const std::string prefix = StagePrefix(resolved);
  std::vector<std::string> names;
  UnlessOutOfReach([&] { names = fs.List(parent); });
  for (const std::string& name : names) {
    if (!name.starts_with(prefix)) continue;
    // It may be the old half of an exchange that is not durable yet.
    fs.SyncDirectory(parent);
    UnlessOutOfReach([&] {
      // Renamed first, or its owner might publish it half removed.
      const std::string doomed = NewStagePath(resolved);
      fs.Rename(JoinPath(parent, name), doomed, RenameMode::kReplace);
      RemoveTree(fs, doomed);
    });
  }
}

Stage::Stage(FileSystem& fs, const std::string& target)
    : fs_(fs), target_(Resolve(fs, target)), directory_(NewStagePath(target_)) {
  const std::string parent = ParentPath(target_);
  fs_.CreateDirectories(parent);
  const std::optional<FileInfo> existing = fs_.Stat(target_);
  const std::optional<FileInfo> outer = fs_.Stat(parent);
  if (existing && outer && existing->is_directory() && existing->device != outer->device) {
    Fail(ErrorKind::kUnsupported,
         "{}: a mount point cannot be replaced. Write to a path inside it.", target);
  }
  RemoveStages(fs_, target_);
  fs_.CreateDirectories(directory_);
}

Stage::~Stage() {
  try {
    if (remove_at_end_) RemoveTree(fs_, directory_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next export tries again.
  }
}

void Stage::CheckCanReplaceDirectory() {
  const std::string a = JoinPath(directory_, "a");
  const std::string b = JoinPath(directory_, "b");
  fs_.CreateDirectories(a);
  fs_.CreateDirectories(b);
  try {
    fs_.Rename(a, b, RenameMode::kExchange);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported) throw;
    Fail(ErrorKind::kUnsupported,
         "{}: this file system cannot exchange two directories, so an overwrite could be left half "
         "done. Write to a new path.",
         target_);
  }
  fs_.Remove(a);
  fs_.Remove(b);
}

void Stage::PublishFile(const std::string& name, bool replace) {
  const std::string staged = JoinPath(directory_, name);
  if (replace && IsFile(fs_, target_)) fs_.CopyPermissions(target_, staged);
  fs_.Rename(staged, target_, replace ? RenameMode::kReplace : RenameMode::kNoReplace);
  SyncDirectoryAndAncestors(fs_, ParentPath(target_));
}

void Stage::PublishDirectory() {
  if (IsDirectory(fs_, target_)) fs_.CopyPermissions(target_, directory_);
  fs_.SyncDirectory(directory_);
  // A directory can replace only an empty one, so this loses nothing that appeared meanwhile.
  fs_.Rename(directory_, target_, RenameMode::kReplace);
  SyncDirectoryAndAncestors(fs_, ParentPath(target_));
}

void Stage::ReplaceDirectory(const std::function<bool(const std::string&)>& is_replaced) {
  for (const std::string& name : fs_.List(target_)) {
    if (is_replaced(name)) continue;
    if (fs_.StatLink(JoinPath(directory_, name))) {
      Fail(ErrorKind::kAlreadyExists,
           "{}: this is no part of a checkpoint, but the export has a file of the same name. Move "
           "it away, or write to a new path.",
           Printable(JoinPath(target_, name)));
    }
    LinkTree(fs_, JoinPath(target_, name), JoinPath(directory_, name));
  }
  fs_.CopyPermissions(target_, directory_);
  fs_.SyncDirectory(directory_);
  fs_.Rename(directory_, target_, RenameMode::kExchange);

  // The stage now holds the old files, which must stay until the exchange is durable.
  remove_at_end_ = false;
  for (const std::string& name : fs_.List(directory_)) {
    const std::string kept = JoinPath(target_, name);
    if (!is_replaced(name) && !fs_.StatLink(kept)) {  // It appeared while we were linking.
      fs_.Rename(JoinPath(directory_, name), kept, RenameMode::kNoReplace);
    }
  }
  SyncDirectoryAndAncestors(fs_, target_);
  remove_at_end_ = true;
}

}  // namespace shardkeep
