// Lets a test watch, count and fail the calls to real files.
#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <string_view>

#include "ckpt/io/file_system.h"

namespace shardkeep::testing {

// The local file system, with a hook before each call. It skips syncs, which no test here can
// observe and which would take most of the time.
class HookedFileSystem final : public FileSystem {
 public:
  // This is called before each call, from any thread, and may throw. It is also called with
  // "renamed" after a rename that succeeded.
  std::function<void(std::string_view call, const std::string& path)> hook;
  // If this is true, IsCached returns false, so reads take the direct path.
  bool looks_cold = false;
  bool real_direct = true;  // If this is false, direct reads come from the page cache.
  bool can_map = false;  // If this is true, cached bytes may be mapped, and are then not counted.
  int64_t damaged_byte = -1;  // If a file has a byte at this offset, reads flip a bit of it.
  std::atomic<int64_t> bytes_read = 0;
  std::atomic<int64_t> reads = 0;

  void Before(std::string_view call, const std::string& path) const {
    if (hook) hook(call, path);
  }

  std::unique_ptr<ReadableFile> OpenForRead(const std::string& path) override;
  std::unique_ptr<WritableFile> Create(const std::string& path, WriteMode mode) override;
  std::optional<FileInfo> Stat(const std::string& path) override;
  std::optional<FileInfo> StatLink(const std::string& path) override;
  std::vector<std::string> List(const std::string& directory) override;
  bool CreateDirectories(const std::string& path) override;
  void Rename(const std::string& from, const std::string& to, RenameMode mode) override;
  void Link(const std::string& existing, const std::string& path) override;
  void CopyPermissions(const std::string& from, const std::string& to) override;
  void Unlock(const std::string& directory) override;
  bool Remove(const std::string& path) override;
  void SyncDirectory(const std::string& path) override;
  std::string RealPath(const std::string& path) override;

 private:
  FileSystem& After(std::string_view call, const std::string& path) const;
};

}  // namespace shardkeep::testing
