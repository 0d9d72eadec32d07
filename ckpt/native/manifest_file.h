// The manifest as a file in a checkpoint's directory.
#pragma once

#include <optional>
#include <string>

#include "ckpt/io/file_system.h"
#include "ckpt/native/format/manifest.h"

namespace shardkeep {

// True if Shardkeep wrote here: there is a manifest, even a damaged one, a shard or a pending file.
// Some other program's file that happens to be called "manifest" does not count.
bool HasNativeFiles(FileSystem& fs, const std::string& directory);

// True if the directory is empty, or has a pending file and no manifest: a first save there is
// under way, or was killed. Shards without a pending file are not that: they have lost their
// manifest. A marker that has outlived its checkpoint counts as nothing.
bool IsUnfinishedSave(FileSystem& fs, const std::string& directory);

// Empty if there is no manifest.
std::optional<std::string> ReadManifestBytes(FileSystem& fs, const std::string& directory,
                                             bool bypass_cache = false);

// Empty if there is no manifest. Throws as DecodeManifest does.
std::optional<Manifest> ReadManifest(FileSystem& fs, const std::string& directory);

std::string ManifestPath(const std::string& directory);
std::string ShardPath(const std::string& directory, const Manifest& manifest, int64_t file);

// What is wrong with a shard that has this size, or none because it is missing; empty if nothing.
std::optional<std::string> ShardSizeProblem(const std::string& directory, const Manifest& manifest,
                                            int64_t file, const std::optional<FileInfo>& found);

struct MissingShard {
  int64_t file = 0;
  std::string problem;
};

// The first shard from number `first` on that is not there at its size.
std::optional<MissingShard> FirstMissingShard(FileSystem& fs, const std::string& directory,
                                              const Manifest& manifest, int64_t first);

// The problem with the first of all shards that is not there at its size.
std::optional<std::string> FindMissingShard(FileSystem& fs, const std::string& directory,
                                            const Manifest& manifest);

}  // namespace shardkeep
