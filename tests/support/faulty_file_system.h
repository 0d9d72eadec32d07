// A file system in memory that fails at the calls that a test chooses.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "ckpt/io/file_system.h"
#include "tests/support/fault.h"
#include "tests/support/memory_disk.h"

namespace shardkeep::testing {

// A disk that several FaultyFileSystems use at once.
class SharedDisk {
 public:
  explicit SharedDisk(MemoryDisk disk = {}) : disk_(std::move(disk)) {}

  MemoryDisk Snapshot() const {
    const std::lock_guard lock(mutex_);
    return disk_;
  }

  // If this is set, it is shown the disk after each call that may have changed it, before any other
  // call.
  std::function<void(const MemoryDisk&)> watcher;

 private:
  friend class FaultyFileSystem;

  mutable std::mutex mutex_;
  MemoryDisk disk_;
};

// One process's view of a SharedDisk. Its errors have the words of the local file system's. Paths
// start at the root; there are no symbolic links and no permissions.
class FaultyFileSystem final : public FileSystem {
 public:
  // With a `lag`, what others do to names shows only after so many further calls through this view,
  // as in the directory cache of a network file system. Changes still go to the disk at once.
  explicit FaultyFileSystem(SharedDisk& shared, int lag = 0);

  // Returns the fault for a call. It is asked before each call, with no lock held, so it may wait
  // or use the disk itself.
  std::function<Fault(const Call&)> hook;

  std::unique_ptr<ReadableFile> OpenForRead(const std::string& path) override;
  std::unique_ptr<WritableFile> Create(const std::string& path, WriteMode mode) override;
  std::optional<FileInfo> Stat(const std::string& path) override;
  std::optional<FileInfo> StatLink(const std::string& path) override { return Stat(path); }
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
  class Reader;
  class Writer;
  using Inode = MemoryDisk::Inode;

  // Runs `effect` with the disk locked, unless a fault prevents it.
  void Perform(std::string_view name, const std::string& path,
               const std::function<void(Fault)>& effect);

  // The caller of the next five methods must hold the disk's lock.
  Inode See(Inode directory, const std::string& name) const;
  Inode Resolve(const std::string& path) const;
  Inode Require(const std::string& path) const;
  MemoryDisk::Edit Place(const std::string& path) const;
  FileInfo InfoOf(Inode inode) const;

  SharedDisk& shared_;
  MemoryDisk& disk_;
  std::atomic<int64_t> calls_ = 0;
  std::atomic<Fault> lasting_ = Fault::kNone;
  // The disk's count of changes at each of the latest calls. Changes before the first entry are
  // visible.
  std::deque<size_t> horizons_;
  std::set<Inode> known_directories_;  // The directories that mkdir has found to exist.
};

}  // namespace shardkeep::testing
