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

struct FileInfo {
  enum class Type : uint8_t { kFile, kDirectory, kSymlink, kOther };

  Type type = Type::kOther;
  int64_t size_bytes = 0;
  uint64_t device = 0;
  uint64_t inode = 0;  // The same under all hard links to a file.
  int64_t modified_ns = 0;
  // The time of the last change to the bytes, the links or the access, which no program can set.
  int64_t changed_ns = 0;
  uint32_t links = 0;
  std::array<uint32_t, 3> access = {};  // The mode, the owner and the group.

  bool is_file() const { return type == Type::kFile; }
  bool is_directory() const { return type == Type::kDirectory; }

  // False once the file has been replaced or written.
  bool IsSameVersion(const FileInfo& other) const {
    return inode == other.inode && modified_ns == other.modified_ns;
  }
};

// Safe from any thread.
class ReadableFile {
 public:
  virtual ~ReadableFile() = default;

  virtual const std::string& path() const = 0;
  virtual const FileInfo& info() const = 0;

  // Both return the bytes read, which are fewer than asked only at the end of the file.
  virtual int64_t Read(int64_t offset, MutableByteSpan out) const = 0;
  // Goes past the page cache. Everything must be aligned to kDirectAlignment.
  virtual int64_t ReadDirect(int64_t offset, MutableByteSpan out) const = 0;

  // Returns true if the file has been written or truncated since it was opened.
  virtual bool WasWritten() const { return false; }

  // A hint: whether Read would find this byte in memory.
  virtual bool IsCached(int64_t offset) const = 0;

  // Shows `use` the bytes where they lie in the page cache, with no copy, for the time of the call.
  // Returns false instead where that cannot be done safely; Read then works, or says why not.
  // If the file is truncated during the call, `use` may see zeros in place of its bytes.
  virtual bool WithMapped(Range /*bytes*/,
                          const std::function<void(const std::byte*)>& /*use*/) const {
    return false;
  }
};

// Write is safe from any thread. Nothing is durable before Sync returns.
class WritableFile {
 public:
  virtual ~WritableFile() = default;

  // Claims space, where the file system can, so that a full disk shows before the work is done.
  virtual void Reserve(int64_t size_bytes) = 0;
  virtual void Write(int64_t offset, ByteSpan data) = 0;
  virtual void Truncate(int64_t size_bytes) = 0;
  virtual void Sync() = 0;
  // Reports errors, which the destructor cannot.
  virtual void Close() = 0;
};

enum class WriteMode : uint8_t {
  kBuffered,
  kDirect,  // Every write is aligned to kDirectAlignment, and may go past the page cache.
};

enum class RenameMode : uint8_t {
  kReplace,
  kNoReplace,  // kAlreadyExists if the new name is taken.
  kExchange,   // Swaps the two names; kUnsupported where the file system cannot.
};

// All file access goes through this, so that tests can substitute one that fails. Methods are safe
// from any thread and throw Error with the path in its message. A change to a directory is durable
// only after SyncDirectory.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual std::unique_ptr<ReadableFile> OpenForRead(const std::string& path) = 0;

  // kAlreadyExists if the name is taken.
  virtual std::unique_ptr<WritableFile> Create(const std::string& path, WriteMode mode) = 0;

  // Empty if there is nothing at `path`. Both go past a network file system's attribute cache.
  virtual std::optional<FileInfo> Stat(const std::string& path) = 0;
  // Describes a symbolic link itself.
  virtual std::optional<FileInfo> StatLink(const std::string& path) = 0;

  // Names, sorted.
  virtual std::vector<std::string> List(const std::string& directory) = 0;

  // With its parents. False if it was there already.
  virtual bool CreateDirectories(const std::string& path) = 0;

  // Atomic.
  virtual void Rename(const std::string& from, const std::string& to, RenameMode mode) = 0;

  // A hard link; to a symbolic link itself, not its target.
  virtual void Link(const std::string& existing, const std::string& path) = 0;

  virtual void CopyPermissions(const std::string& from, const std::string& to) = 0;

  // Lets the owner of a directory list and change it. Does nothing to another user's.
  virtual void Unlock(const std::string& directory) = 0;

  // A file or an empty directory. False if it was not there.
  virtual bool Remove(const std::string& path) = 0;

  virtual void SyncDirectory(const std::string& path) = 0;

  // Absolute, with the links in the part that exists resolved.
  virtual std::string RealPath(const std::string& path) = 0;
};

// The operating system's files. Where O_DIRECT is refused, it uses the page cache instead.
FileSystem& LocalFileSystem();

}  // namespace shardkeep
