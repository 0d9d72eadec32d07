// The interface through which Shardkeep reaches files. Context::file_system can substitute another
// implementation.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// Direct I/O needs addresses, offsets and sizes to be multiples of this.
inline constexpr int64_t kDirectAlignment = 4096;

// The status of a file, as stat(2) gives it.
struct FileInfo {
  enum class Type : uint8_t { kFile, kDirectory, kSymlink, kOther };

  Type type = Type::kOther;
  int64_t size_bytes = 0;
  uint64_t device = 0;
  uint64_t inode = 0;  // The inode number, which all hard links to a file share.
  int64_t modified_ns = 0;
  // The time of the last change to the bytes, the links or the permissions (ctime). No program can
  // set it.
  int64_t changed_ns = 0;
  uint32_t links = 0;
  std::array<uint32_t, 3> access = {};  // The mode, the owner and the group.

  bool is_file() const { return type == Type::kFile; }
  bool is_directory() const { return type == Type::kDirectory; }

  // Returns false if the file was replaced or written between this status and `other`.
  bool IsSameVersion(const FileInfo& other) const {
    return inode == other.inode && modified_ns == other.modified_ns;
  }
};

// An open file. All methods are safe from any thread.
class ReadableFile {
 public:
  virtual ~ReadableFile() = default;

  virtual const std::string& path() const = 0;
  virtual const FileInfo& info() const = 0;

  // Reads into `out` from `offset` on. Returns the number of bytes read, which is less than asked
  // only at the end of the file.
  virtual int64_t Read(int64_t offset, MutableByteSpan out) const = 0;
  // Reads as Read does, but bypasses the page cache where the file system allows. `offset` and the
  // address and size of `out` must be aligned to kDirectAlignment.
  virtual int64_t ReadDirect(int64_t offset, MutableByteSpan out) const = 0;

  // Returns true if the file has been written or truncated since it was opened.
  virtual bool WasWritten() const { return false; }

  // Returns whether Read would find the byte at `offset` in memory. This is only a hint.
  virtual bool IsCached(int64_t offset) const = 0;

  // Calls `use` with the address of `bytes` in the page cache, without a copy, and returns true.
  // The address is valid only during that call. Returns false instead where that cannot be done
  // safely; Read then works, or throws the reason. If the file is truncated during the call, `use`
  // may see zeros in place of its bytes.
  virtual bool WithMapped(Range /*bytes*/,
                          const std::function<void(const std::byte*)>& /*use*/) const {
    return false;
  }
};

// A file that is being written. Write is safe from any thread. Nothing is durable before Sync
// returns.
class WritableFile {
 public:
  virtual ~WritableFile() = default;

  // Claims space, where the file system can, so that a full disk shows before the work is done.
  virtual void Reserve(int64_t size_bytes) = 0;
  virtual void Write(int64_t offset, ByteSpan data) = 0;
  virtual void Truncate(int64_t size_bytes) = 0;
  virtual void Sync() = 0;
  // Closes the file and throws if that fails, which the destructor cannot.
  virtual void Close() = 0;
};

enum class WriteMode : uint8_t {
  kBuffered,
  kDirect,  // Every write must be aligned to kDirectAlignment, and may bypass the page cache.
};

enum class RenameMode : uint8_t {
  kReplace,
  kNoReplace,  // Rename throws Error (kAlreadyExists) if the new name is taken.
  // Rename swaps the two names, or throws Error (kUnsupported) if the file system cannot.
  kExchange,
};

// The engine reaches files through a FileSystem, so that tests can substitute one that fails.
// Methods are safe from any thread and throw Error with the path in its message. A change to a
// directory is durable only after SyncDirectory.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual std::unique_ptr<ReadableFile> OpenForRead(const std::string& path) = 0;

  // Creates a file at `path`. Throws Error (kAlreadyExists) if the name is taken.
  virtual std::unique_ptr<WritableFile> Create(const std::string& path, WriteMode mode) = 0;

  // Returns the status of `path`, or nothing if nothing is there. It bypasses a network file
  // system's attribute cache.
  virtual std::optional<FileInfo> Stat(const std::string& path) = 0;
  // Returns what Stat does, but describes a symbolic link itself and not its target.
  virtual std::optional<FileInfo> StatLink(const std::string& path) = 0;

  // Returns the sorted names of the entries of `directory`.
  virtual std::vector<std::string> List(const std::string& directory) = 0;

  // Creates the directory `path` and its parents. Returns false if it was there already.
  virtual bool CreateDirectories(const std::string& path) = 0;

  // Renames `from` to `to` atomically.
  virtual void Rename(const std::string& from, const std::string& to, RenameMode mode) = 0;

  // Makes `path` a hard link to `existing`. If that is a symbolic link, it is not followed.
  virtual void Link(const std::string& existing, const std::string& path) = 0;

  virtual void CopyPermissions(const std::string& from, const std::string& to) = 0;

  // Lets the owner of `directory` list and change it. It does nothing to another user's directory.
  virtual void Unlock(const std::string& directory) = 0;

  // Removes a file or an empty directory. Returns false if it was not there.
  virtual bool Remove(const std::string& path) = 0;

  virtual void SyncDirectory(const std::string& path) = 0;

  // Returns `path` as an absolute path, with the symbolic links in the part that exists resolved.
  virtual std::string RealPath(const std::string& path) = 0;
};

// Returns the operating system's file system. Where O_DIRECT is refused, it uses the page cache
// instead.
FileSystem& LocalFileSystem();

}  // namespace shardkeep
