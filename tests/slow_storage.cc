// A library for LD_PRELOAD that makes one directory behave like storage on a network. Each call of
// the C library that concerns a file in it is delayed and logged. tests/cli/slow_storage.py sets
// the variables below, and reads the logs.
//
//   SLOW_STORAGE_DIRECTORY  the directory, as an absolute path without symbolic links
//   SLOW_STORAGE_DELAY_US   the microseconds that are added to each call
//   SLOW_STORAGE_LOGS       the directory in which each process writes a log, named by its id
//   SLOW_STORAGE_NETWORK    1 if statfs is to report NFS
//
// A log has a line for each call, with tabs between the kind, the rank, the bytes, the times of
// start and end in nanoseconds, and the path. Calls that a client answers by itself, such as lseek
// and fcntl, are left alone. Page faults and the reads and writes within stdio are not seen.

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>
#include <thread>

namespace {

// Every wrapped function takes at most six integers or pointers, and returns one. On 64-bit Linux
// those all travel in the same registers, so one signature serves for all of them.
using Word = intptr_t;
using Arguments = std::array<Word, 6>;
using Function = Word (*)(Word, Word, Word, Word, Word, Word);

template <typename T>
T* AsPointer(Word word) {
  return reinterpret_cast<T*>(word);  // NOLINT(performance-no-int-to-ptr)
}

const char* Variable(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : otherwise;
}

struct Settings {
  std::string directory = Variable("SLOW_STORAGE_DIRECTORY");
  std::chrono::microseconds delay{std::strtoll(Variable("SLOW_STORAGE_DELAY_US"), nullptr, 10)};
  std::string logs = Variable("SLOW_STORAGE_LOGS");
  bool is_network = std::string_view(Variable("SLOW_STORAGE_NETWORK")) == "1";
  std::string rank = Variable("OMPI_COMM_WORLD_RANK", Variable("RANK", "-1"));
};

const Settings& TheSettings() {
  static const Settings* const kSettings = new Settings;  // Calls still come during exit.
  return *kSettings;
}

std::string PathOfDescriptor(int fd) {
  if (fd < 0 && fd != AT_FDCWD) return "";
  const std::string link =
      fd == AT_FDCWD ? "/proc/thread-self/cwd" : "/proc/thread-self/fd/" + std::to_string(fd);
  std::array<char, PATH_MAX> path;  // NOLINT(*-member-init)
  const Word size = syscall(SYS_readlinkat, AT_FDCWD, link.c_str(), path.data(), path.size());
  return size > 0 ? std::string(path.data(), size) : "";
}

std::string PathAt(Word directory_fd, Word path) {
  std::string name = path != 0 ? AsPointer<const char>(path) : "";
  if (name.starts_with('/')) return name;
  const std::string directory = PathOfDescriptor(static_cast<int>(directory_fd));
  return name.empty() ? directory : directory + "/" + name;
}

// Each of these returns the file that a call concerns.
std::string ByPath(const Arguments& arguments) { return PathAt(AT_FDCWD, arguments[0]); }
std::string ByPathAt(const Arguments& arguments) { return PathAt(arguments[0], arguments[1]); }
std::string ByDescriptor(const Arguments& arguments) { return PathAt(arguments[0], 0); }
std::string ByMapping(const Arguments& arguments) { return PathAt(arguments[4], 0); }
std::string ByStream(const Arguments& arguments) {
  return arguments[0] != 0 ? PathOfDescriptor(dirfd(AsPointer<DIR>(arguments[0]))) : "";
}

bool IsSlow(std::string_view path) {
  const std::string& directory = TheSettings().directory;
  return !directory.empty() && path.starts_with(directory) &&
         (path.size() == directory.size() || path[directory.size()] == '/');
}

int64_t NowNs() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

// Returns the descriptor of this process's log. The child of a fork gets a log of its own.
int LogDescriptor() {
  static std::atomic<int64_t> owner_and_fd = 0;
  const int64_t pid = getpid();
  int64_t known = owner_and_fd;
  if (known >> 32 == pid) return static_cast<int>(known);
  const std::string path = TheSettings().logs + "/" + std::to_string(pid);
  const auto fd = static_cast<int>(
      syscall(SYS_openat, AT_FDCWD, path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (fd < 0) std::abort();  // Counts that are too low would let a test pass.
  if (owner_and_fd.compare_exchange_strong(known, pid << 32 | fd)) return fd;
  syscall(SYS_close, fd);
  return static_cast<int>(known);
}

void Log(std::string_view kind, int64_t bytes, int64_t start_ns, const std::string& path) {
  if (TheSettings().logs.empty()) return;
  std::string line = std::string(kind) + "\t" + TheSettings().rank + "\t";
  for (const int64_t number : {bytes, start_ns, NowNs()}) line += std::to_string(number) + "\t";
  line += path + "\n";
  syscall(SYS_write, LogDescriptor(), line.data(), line.size());
}

Word Forward(Function real, std::string_view kind, std::string (*file_of)(const Arguments&),
             const Arguments& arguments) {
  int error_number = errno;
  const auto call = [&] {
    errno = error_number;
    const auto& [a, b, c, d, e, f] = arguments;
    const Word result = real(a, b, c, d, e, f);
    error_number = errno;
    return result;
  };
  const std::string path = file_of(arguments);
  if (!IsSlow(path)) return call();

  const int64_t start_ns = NowNs();
  Word result = 0;
  if (kind == "readdir") {
    // The C library fetches entries in batches. Only a fetch moves the descriptor's position, and
    // only the fetch that finds the end leaves the stream's position as it was.
    DIR* stream = AsPointer<DIR>(arguments[0]);
    const off_t fetched = lseek(dirfd(stream), 0, SEEK_CUR);
    const Word position = telldir(stream);
    result = call();
    if (lseek(dirfd(stream), 0, SEEK_CUR) == fetched && telldir(stream) != position) return result;
    std::this_thread::sleep_for(TheSettings().delay);
  } else {
    std::this_thread::sleep_for(TheSettings().delay);
    result = call();
  }
  if (kind == "statfs" && static_cast<int>(result) == 0 && TheSettings().is_network) {
    AsPointer<struct statfs>(arguments[1])->f_type = NFS_SUPER_MAGIC;
  }
  if (kind == "getdents") kind = "readdir";
  Log(kind, (kind == "read" || kind == "write") && result > 0 ? result : 0, start_ns, path);
  errno = error_number;
  return result;
}

}  // namespace

// Defines the C library's function `name`, under another C++ name than its headers declare.
#define WRAP(name, kind, file_of)                                                             \
  extern "C" [[gnu::visibility("default")]] Word Wrapped_##name(Word, Word, Word, Word, Word, \
                                                                Word) __asm__(#name);         \
  Word Wrapped_##name(Word a, Word b, Word c, Word d, Word e, Word f) {                       \
    static const auto kReal = reinterpret_cast<Function>(dlsym(RTLD_NEXT, #name));            \
    return Forward(kReal, kind, file_of, {a, b, c, d, e, f});                                 \
  }
#define WRAP_WITH_64(name, kind, file_of) WRAP(name, kind, file_of) WRAP(name##64, kind, file_of)

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier)
WRAP_WITH_64(open, "open", ByPath)
WRAP_WITH_64(creat, "open", ByPath)
WRAP_WITH_64(fopen, "open", ByPath)
WRAP_WITH_64(openat, "open", ByPathAt)
WRAP(__open_2, "open", ByPath)
WRAP(__open64_2, "open", ByPath)
WRAP(opendir, "open", ByPath)
WRAP(close, "close", ByDescriptor)
WRAP(closedir, "close", ByStream)
WRAP_WITH_64(stat, "stat", ByPath)
WRAP_WITH_64(lstat, "stat", ByPath)
WRAP_WITH_64(fstat, "stat", ByDescriptor)
WRAP_WITH_64(fstatat, "stat", ByPathAt)
WRAP(statx, "stat", ByPathAt)
WRAP(access, "stat", ByPath)
WRAP(faccessat, "stat", ByPathAt)
WRAP(readlink, "stat", ByPath)
WRAP(realpath, "stat", ByPath)
WRAP_WITH_64(statfs, "statfs", ByPath)
WRAP_WITH_64(fstatfs, "statfs", ByDescriptor)
WRAP(read, "read", ByDescriptor)
WRAP(readv, "read", ByDescriptor)
WRAP_WITH_64(pread, "read", ByDescriptor)
WRAP_WITH_64(preadv, "read", ByDescriptor)
WRAP(preadv2, "read", ByDescriptor)
WRAP(preadv64v2, "read", ByDescriptor)
WRAP(__read_chk, "read", ByDescriptor)
WRAP(__pread_chk, "read", ByDescriptor)
WRAP(__pread64_chk, "read", ByDescriptor)
WRAP(write, "write", ByDescriptor)
WRAP(writev, "write", ByDescriptor)
WRAP_WITH_64(pwrite, "write", ByDescriptor)
WRAP_WITH_64(pwritev, "write", ByDescriptor)
WRAP_WITH_64(mmap, "mmap", ByMapping)
WRAP(fsync, "sync", ByDescriptor)
WRAP(fdatasync, "sync", ByDescriptor)
WRAP_WITH_64(fallocate, "resize", ByDescriptor)
WRAP_WITH_64(posix_fallocate, "resize", ByDescriptor)
WRAP_WITH_64(ftruncate, "resize", ByDescriptor)
WRAP_WITH_64(truncate, "resize", ByPath)
WRAP(rename, "rename", ByPath)
WRAP(renameat, "rename", ByPathAt)
WRAP(renameat2, "rename", ByPathAt)
WRAP(link, "link", ByPath)
WRAP(linkat, "link", ByPathAt)
WRAP(unlink, "remove", ByPath)
WRAP(unlinkat, "remove", ByPathAt)
WRAP(rmdir, "remove", ByPath)
WRAP(remove, "remove", ByPath)
WRAP(mkdir, "mkdir", ByPath)
WRAP(mkdirat, "mkdir", ByPathAt)
WRAP_WITH_64(readdir, "readdir", ByStream)
WRAP(getdents64, "getdents", ByDescriptor)
WRAP(readdir_r, "readdir", ByStream)
WRAP(readdir64_r, "readdir", ByStream)
WRAP(chmod, "change", ByPath)
WRAP(fchmod, "change", ByDescriptor)
WRAP(fchmodat, "change", ByPathAt)
WRAP(chown, "change", ByPath)
WRAP(utimensat, "change", ByPathAt)
WRAP(flock, "lock", ByDescriptor)
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)
