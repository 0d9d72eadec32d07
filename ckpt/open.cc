#include "ckpt/open.h"

#include "ckpt/agreement.h"
#include "ckpt/base/archive.h"
#include "ckpt/base/fail.h"
#include "ckpt/io/file_util.h"
#include "ckpt/native/manifest_file.h"
#include "ckpt/native/native_source.h"
#include "ckpt/run_directory.h"

namespace shardkeep {
namespace {

std::string FindDirectory(const std::string& path, const Context& context) {
  FileSystem& fs = context.fs();
  if (HasNativeFiles(fs, path)) return path;
  if (!ListSteps(fs, path).empty()) return LatestCompleteStep(path, context);
  Fail(ErrorKind::kNotFound, "{}: {}. Check the path.", path,
       fs.Stat(path) ? "this is not a Shardkeep checkpoint" : "no such file or directory");
}

}  // namespace

bool IsNativePath(FileSystem& fs, const std::string& path) {
  return HasNativeFiles(fs, path) || !ListSteps(fs, path).empty();
}

std::optional<std::string> FindMissingFile(const Source& source) {
  const auto* native = dynamic_cast<const NativeSource*>(&source);
  if (native == nullptr) return std::nullopt;
  return FindMissingShard(native->fs(), native->path(), native->manifest());
}

SourcePtr OpenCheckpoint(const std::string& path, const Context& context) {
  const Group group = context.group();
  RequireSamePath(path, group);
  const std::string found = group.OnRoot([&] {
    const std::string directory = FindDirectory(path, context);
    const std::optional<std::string> bytes = ReadManifestBytes(context.fs(), directory);
    if (!bytes) {
      Fail(ErrorKind::kCorrupt,
           "{}: the file is missing: the save never finished, or it was not copied. Copy it "
           "again, or use an earlier checkpoint.",
           ManifestPath(directory));
    }
    return Encode(directory, *bytes);
  });
  std::string directory;
  std::string bytes;
  Decode(found, directory, bytes);
  // All ranks have the same bytes, so they all fail here or none does.
  return std::make_shared<NativeSource>(context.fs(), directory,
                                        DecodeManifest(bytes, ManifestPath(directory)));
}

}  // namespace shardkeep
