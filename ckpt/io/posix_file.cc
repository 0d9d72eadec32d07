#include "ckpt/io/posix_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <system_error>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_watch.h"
#include "ckpt/io/mapping_guard.h"

namespace shardkeep {
namespace {

// Without O_NONBLOCK, opening a FIFO by mistake would wait for ever.
constexpr int kReadFlags = O_RDONLY | O_CLOEXEC | O_NONBLOCK;

int OpenOrFail(const std::string& path, int flags, std::string_view action) {
  const int fd = TEMP_FAILURE_RETRY(open(path.c_str(), flags, 0666));
  if (fd < 0) FailWithErrno(errno, action, path);
  return fd;
}

int OpenForReading(const std::string& path) {
  const int fd = TEMP_FAILURE_RETRY(open(path.c_str(), kReadFlags));
  if (fd >= 0) return fd;
  if (errno != EWOULDBLOCK) FailWithErrno(errno, "open", path);
  // Another process, such as a file server, holds a lease on the file and has now been asked to
  // give it up. A blocking open waits for that, at most for the kernel's lease-break-time.
  return OpenOrFail(path, kReadFlags & ~O_NONBLOCK, "open");
}

// A read-only mapping of some bytes of a file. If the kernel refuses the mapping, Populate returns
// null.
class Mapping {
 public:
  // The mapping's ends are rounded to huge pages, each of which the kernel can then map in one
  // step.
  Mapping(int fd, Range bytes)
      : bytes_(bytes),
        mapped_{RoundDown(bytes.begin, kHugePage), RoundUp(bytes.end, kHugePage)},
        start_(mmap(nullptr, mapped_.size(), PROT_READ, MAP_SHARED, fd, mapped_.begin)) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    if (start_ != MAP_FAILED) munmap(start_, mapped_.size());
  }

  // Returns whether the first page is in the page cache, or true if it cannot tell. Unlike a trial
  // read, this starts no I/O.
  bool IsResident() const {
    unsigned char resident = 1;
    if (start_ != MAP_FAILED) mincore(At(FirstPage()), 1, &resident);
    return (resident & 1) != 0;
  }

  // Reads all pages in at once, and returns the bytes. A failing disk or a short file then gives
  // null here, and not a SIGBUS later. Kernels before 5.14 cannot do this, and give null too.
  const std::byte* Populate() const {
    constexpr int kPopulateRead = 22;  // The value of MADV_POPULATE_READ, which older headers lack.
    if (start_ == MAP_FAILED ||
        madvise(At(FirstPage()), bytes_.end - FirstPage(), kPopulateRead) != 0) {
      return nullptr;
    }
    return At(bytes_.begin);
  }

  MappingGuard Guard() const { return {start_, static_cast<size_t>(mapped_.size())}; }

 private:
  static constexpr int64_t kHugePage = 2 * kMiB;

  int64_t FirstPage() const { return RoundDown(bytes_.begin, sysconf(_SC_PAGESIZE)); }
  std::byte* At(int64_t offset) const {
    return static_cast<std::byte*>(start_) + (offset - mapped_.begin);
  }

  Range bytes_;
  Range mapped_;
  void* start_;
};

// Returns whether `fd` is on one of the common local file systems. On a network file system,
// another host that removes the file can take mapped pages away.
bool IsOnLocalDisk(int fd) {
  constexpr std::array<uint32_t, 5> kLocal = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                              TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC};
  struct statfs status = {};
  return fstatfs(fd, &status) == 0 &&
         std::ranges::count(kLocal, static_cast<uint32_t>(status.f_type)) > 0;
}

class PosixReadableFile final : public ReadableFile {
 public:
  explicit PosixReadableFile(const std::string& path)
      : path_(path),
        buffered_(OpenForReading(path)),
        direct_(open(path.c_str(), kReadFlags | O_DIRECT)),
        is_local_(IsOnLocalDisk(buffered_.get())) {
    const std::optional<FileInfo> info = StatAt(buffered_.get(), "", AT_EMPTY_PATH);
    if (!info) FailWithErrno(errno, "examine", path);
    if (!info->is_file()) Fail(ErrorKind::kInvalidArgument, "{}: not a regular file.", path);
    info_ = *info;
    // The name may have passed to another file between the two opens.
    const std::optional<FileInfo> direct_info =
        direct_.get() < 0 ? std::nullopt : StatAt(direct_.get(), "", AT_EMPTY_PATH);
    direct_works_ = direct_info && direct_info->IsSameVersion(info_);
  }

  const std::string& path() const override { return path_; }
  const FileInfo& info() const override { return info_; }

  int64_t Read(int64_t offset, MutableByteSpan out) const override {
    int64_t done = 0;
    while (done < std::ssize(out)) {
      const ssize_t got =
          pread(buffered_.get(), out.data() + done, out.size() - done, offset + done);
      if (got == 0) break;
      if (got < 0 && errno != EINTR) FailWithErrno(errno, "read", path_);
      if (got > 0) done += got;
    }
    return done;
  }

  int64_t ReadDirect(int64_t offset, MutableByteSpan out) const override {
    int64_t done = 0;
    while (direct_works_ && done % kDirectAlignment == 0) {
      const ssize_t got = pread(direct_.get(), out.data() + done, out.size() - done, offset + done);
      if (got >= 0) {
        done += got;
        if (got == 0 || done == std::ssize(out) || offset + done >= info_.size_bytes) return done;
      } else if (errno == EINVAL || errno == EOPNOTSUPP || errno == EAGAIN) {
        direct_works_ = false;
      } else if (errno != EINTR) {
        FailWithErrno(errno, "read", path_);
      }
    }
    // Direct I/O does not work here, so drop what is cached, which makes the read reach the disk.
    posix_fadvise(buffered_.get(), offset + done, std::ssize(out) - done, POSIX_FADV_DONTNEED);
    return done + Read(offset + done, out.subspan(done));
  }

  bool WasWritten() const override {
    const std::optional<FileInfo> now = StatAt(buffered_.get(), "", AT_EMPTY_PATH);
    if (!now) FailWithErrno(errno, "examine", path_);
    return !IsUnchanged(info_, *now);
  }

  bool IsCached(int64_t offset) const override {
    return !direct_works_ || Mapping(buffered_.get(), {offset, offset + 1}).IsResident();
  }

  bool WithMapped(Range bytes, const std::function<void(const std::byte*)>& use) const override {
    if (!is_local_) return false;
    const Mapping mapping(buffered_.get(), bytes);
    const std::byte* data = mapping.Populate();
    if (data == nullptr) return false;
    const MappingGuard guard = mapping.Guard();
    if (guard.is_active()) use(data);
    return guard.is_active();
  }

 private:
  std::string path_;
  Descriptor buffered_;
  Descriptor direct_;
  bool is_local_;
  FileInfo info_;
  mutable std::atomic<bool> direct_works_ = false;
};

class PosixWritableFile final : public WritableFile {
 public:
  PosixWritableFile(const std::string& path, WriteMode mode, bool is_new)
      : path_(path),
        fd_(OpenOrFail(path, O_WRONLY | O_CLOEXEC | (is_new ? O_CREAT | O_EXCL : 0),
                       is_new ? "create" : "open")),
        // O_DIRECT is not given to open, which can create the file and then refuse the flag.
        began_direct_(mode == WriteMode::kDirect && fcntl(fd_.get(), F_SETFL, O_DIRECT) == 0) {}

  // Reserving also lets ext4 and XFS run direct writes side by side, whereas writes that extend a
  // file take turns.
  void Reserve(int64_t size_bytes) override {
    if (TEMP_FAILURE_RETRY(fallocate(fd_.get(), 0, 0, size_bytes)) == 0) return;
    if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG) FailWithErrno(errno, "write", path_);
  }

  void Write(int64_t offset, ByteSpan data) override {
    bool may_fall_back = began_direct_;
    while (!data.empty()) {
      const ssize_t put = pwrite(fd_.get(), data.data(), data.size(), offset);
      if (put > 0) {
        data = data.subspan(put);
        offset += put;
      } else if (put == 0) {
        FailWithErrno(ENOSPC, "write", path_);
      } else if ((errno == EINVAL || errno == EOPNOTSUPP) && std::exchange(may_fall_back, false)) {
        fcntl(fd_.get(), F_SETFL, 0);
      } else if (errno != EINTR) {
        FailWithErrno(errno, "write", path_);
      }
    }
  }

  void Truncate(int64_t size_bytes) override {
    if (TEMP_FAILURE_RETRY(ftruncate(fd_.get(), size_bytes)) != 0)
      FailWithErrno(errno, "set the size", path_);
  }

  void Sync() override {
    if (TEMP_FAILURE_RETRY(fsync(fd_.get())) != 0) FailWithErrno(errno, "sync", path_);
  }

  void Close() override {
    if (fd_.Close() != 0 && errno != EINTR) FailWithErrno(errno, "close", path_);
  }

 private:
  std::string path_;
  Descriptor fd_;
  bool began_direct_;
};

std::pair<ErrorKind, std::string_view> Classify(int error_number) {
  switch (error_number) {
    case ENOENT:
    case ENOTDIR:
      return {ErrorKind::kNotFound, " Check the path."};
    case EEXIST:
    case ENOTEMPTY:
      return {ErrorKind::kAlreadyExists, " Choose another path."};
    case EACCES:
    case EPERM:
    case EROFS:
      return {ErrorKind::kPermissionDenied, " Check the permissions, or choose another path."};
    case ENOSPC:
    case EDQUOT:
      return {ErrorKind::kNoSpace, " The disk is full: free some space, or choose another."};
    case EFBIG:
      return {ErrorKind::kNoSpace, " Raise 'ulimit -f', or use a layout with more files."};
    case ESTALE:
      return {ErrorKind::kReplaced, " Another host has replaced or removed it. Try again."};
    case EMFILE:
      return {ErrorKind::kIo, " Raise 'ulimit -n' to 256 or more."};
    default:
      return {ErrorKind::kIo, ""};
  }
}

}  // namespace

void FailWithErrno(int error_number, std::string_view action, const std::string& path) {
  const auto [kind, advice] = Classify(error_number);
  Fail(kind, "{}: cannot {}: {}.{}", Printable(path), action,
       std::generic_category().message(error_number), advice);
}

int Descriptor::Close() { return fd_ < 0 ? 0 : close(std::exchange(fd_, -1)); }

std::optional<FileInfo> StatAt(int directory_fd, const char* path, int flags) {
  struct statx status = {};
  if (statx(directory_fd, path, flags, STATX_BASIC_STATS, &status) != 0) return std::nullopt;
  FileInfo info;
  if (S_ISREG(status.stx_mode)) info.type = FileInfo::Type::kFile;
  if (S_ISDIR(status.stx_mode)) info.type = FileInfo::Type::kDirectory;
  if (S_ISLNK(status.stx_mode)) info.type = FileInfo::Type::kSymlink;
  info.size_bytes = static_cast<int64_t>(status.stx_size);
  info.device = makedev(status.stx_dev_major, status.stx_dev_minor);
  const auto nanoseconds = [](const statx_timestamp& time) {
    return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
  };
  info.inode = status.stx_ino;
  info.modified_ns = nanoseconds(status.stx_mtime);
  info.changed_ns = nanoseconds(status.stx_ctime);
  info.links = status.stx_nlink;
  info.access = {status.stx_mode, status.stx_uid, status.stx_gid};
  return info;
}

std::unique_ptr<ReadableFile> OpenPosixFile(const std::string& path) {
  return std::make_unique<PosixReadableFile>(path);
}

std::unique_ptr<WritableFile> CreatePosixFile(const std::string& path, WriteMode mode) {
  return std::make_unique<PosixWritableFile>(path, mode, /*is_new=*/true);
}

std::unique_ptr<WritableFile> ReopenPosixFile(const std::string& path, WriteMode mode) {
  return std::make_unique<PosixWritableFile>(path, mode, /*is_new=*/false);
}

}  // namespace shardkeep
