#include "ckpt/native/manifest_file.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/network.h"
#include "ckpt/io/path.h"
#include "ckpt/model/limits.h"
#include "ckpt/native/format/file_names.h"

namespace shardkeep {
namespace {

// A checkpoint without payload can be recognised only by its manifest, so a manifest that is cut
// off or has one damaged byte in its magic counts too.
bool ResemblesManifest(const ReadableFile& file) {
  const std::string start = ReadStart(file, std::ssize(kManifestMagic));
  int differences = 0;
  for (size_t i = 0; i < start.size(); ++i) differences += start[i] != kManifestMagic[i] ? 1 : 0;
  return differences <= (start.size() == kManifestMagic.size() ? 1 : 0);
}

}  // namespace

std::string ManifestPath(const std::string& directory) {
  return JoinPath(directory, kManifestName);
}

std::string ShardPath(const std::string& directory, const Manifest& manifest, int64_t file) {
  return JoinPath(directory, ShardName(manifest.save_id, file));
}

bool HasNativeFiles(FileSystem& fs, const std::string& directory) {
  const std::string path = ManifestPath(directory);
  try {
    if (IsFile(fs, path) && ResemblesManifest(*fs.OpenForRead(path))) return true;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound) throw;
  }
  return IsDirectory(fs, directory) &&
         std::ranges::any_of(fs.List(directory), [](const std::string& name) {
           return ParseShardName(name) || ParsePendingName(name);
         });
}

bool IsUnfinishedSave(FileSystem& fs, const std::string& directory) {
  if (!IsDirectory(fs, directory)) return false;
  const std::vector<std::string> names = fs.List(directory);
  const auto is_pending = [](const std::string& name) {
    return ParsePendingName(name).has_value();
  };
  const auto is_marker = [](const std::string& name) { return ParseMarkerName(name).has_value(); };
  return std::ranges::all_of(names, is_marker) ||
         (std::ranges::any_of(names, is_pending) &&
          !std::ranges::binary_search(names, std::string(kManifestName)));
}

std::optional<std::string> ReadManifestBytes(FileSystem& fs, const std::string& directory,
                                             bool bypass_cache) {
  const std::string path = ManifestPath(directory);
  if (!fs.Stat(path)) return std::nullopt;
  std::unique_ptr<ReadableFile> file;
  try {
    file = fs.OpenForRead(path);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kNotFound) return std::nullopt;  // The step was pruned just now.
    throw;
  }
  if (file->info().size_bytes > kMaxManifestBytes) {
    Fail(ErrorKind::kCorrupt, "{}: it has {} bytes, and a manifest at most {}. Copy it again.",
         path, file->info().size_bytes, FormatBytes(kMaxManifestBytes));
  }
  return ReadRange(*file, {0, file->info().size_bytes}, bypass_cache);
}

std::optional<Manifest> ReadManifest(FileSystem& fs, const std::string& directory) {
  const std::optional<std::string> bytes = ReadManifestBytes(fs, directory);
  if (!bytes) return std::nullopt;
  return DecodeManifest(*bytes, ManifestPath(directory));
}

std::optional<std::string> ShardSizeProblem(const std::string& directory, const Manifest& manifest,
                                            int64_t file, const std::optional<FileInfo>& found) {
  const int64_t expected = manifest.shards[file].size_bytes;
  if (!found || !found->is_file()) {
    return fmt::format("{}: the file is missing.", ShardPath(directory, manifest, file));
  }
  if (found->size_bytes == expected) return std::nullopt;
  return fmt::format("{}: the file has {} bytes, but the manifest records {}.",
                     ShardPath(directory, manifest, file), found->size_bytes, expected);
}

std::optional<MissingShard> FirstMissingShard(FileSystem& fs, const std::string& directory,
                                              const Manifest& manifest, int64_t first) {
  std::mutex mutex;
  std::optional<MissingShard> missing;
  std::atomic<int64_t> end = std::ssize(manifest.shards);
  ForEachFile(end - first, [&](int64_t i) {
    const int64_t file = first + i;
    if (file >= end) return;
    const std::optional<FileInfo> found = fs.Stat(ShardPath(directory, manifest, file));
    std::optional<std::string> problem = ShardSizeProblem(directory, manifest, file, found);
    const std::lock_guard lock(mutex);
    if (!problem || file >= end) return;
    end = file;
    missing = {file, std::move(*problem)};
  });
  return missing;
}

std::optional<std::string> FindMissingShard(FileSystem& fs, const std::string& directory,
                                            const Manifest& manifest) {
  const std::optional<MissingShard> missing = FirstMissingShard(fs, directory, manifest, 0);
  return missing ? std::optional(missing->problem) : std::nullopt;
}

}  // namespace shardkeep
