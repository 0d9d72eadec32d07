#include "convert/formats/hdf5/confinement.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <system_error>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

// The child may map this much memory beyond what the parent has mapped.
constexpr int64_t kMemoryBytes = 2 * kGiB;
constexpr int64_t kStepBytes = kMiB;

// A message from the child to the parent. The bytes of a result or an error follow it, and for a
// read the parent sends the bytes back.
struct Request {
  // NOLINTNEXTLINE(performance-enum-size): padding would be sent uninitialised.
  enum class Kind : uint64_t { kRead, kResult, kDamaged, kUnsupported };

  Kind kind = Kind::kRead;
  int64_t offset = 0;
  int64_t size_bytes = 0;
};

// Send and Receive return false once the other process is gone.
bool Send(int socket, ByteSpan data) {
  while (!data.empty()) {
    const ssize_t sent = send(socket, data.data(), data.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) data = data.subspan(sent);
  }
  return true;
}

bool Receive(int socket, MutableByteSpan out) {
  while (!out.empty()) {
    const ssize_t received = recv(socket, out.data(), out.size(), 0);
    if (received == 0 || (received < 0 && errno != EINTR)) return false;
    if (received > 0) out = out.subspan(received);
  }
  return true;
}

bool Send(int socket, const Request& request) {
  return Send(socket, std::as_bytes(std::span(&request, 1)));
}

void Lower(int resource, rlim_t value) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = limit.rlim_max = std::min(value, limit.rlim_cur);
  setrlimit(resource, &limit);
}

void Confine() {
  // A crash of the child only means that the file is damaged, so it must not run the parent's
  // signal handlers or print anything.
  for (int number = 1; number < NSIG; ++number) {
    if (number != SIGPIPE) std::signal(number, SIG_DFL);
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);
  int64_t mapped_pages = 0;
  if (std::ifstream("/proc/self/statm") >> mapped_pages)
    Lower(RLIMIT_AS, mapped_pages * sysconf(_SC_PAGESIZE) + kMemoryBytes);
  prctl(PR_SET_DUMPABLE, 0);
  Lower(RLIMIT_CORE, 0);
#ifndef __SANITIZE_ADDRESS__  // UBSan runs beside ASan, and opens a pipe to probe memory.
  Lower(RLIMIT_NOFILE, 0);
#endif
}

// Keeps the innermost cause of each failure, since the next call clears the library's own record.
herr_t KeepLastError(hid_t stack, void* last_error) {
  const auto keep = [](unsigned depth, const H5E_error2_t* error, void* text) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  return H5Ewalk2(stack, H5E_WALK_UPWARD, keep, last_error);
}

std::string DescribeLastError(const std::string& last_error) {
  if (last_error.starts_with("truncated file")) return "it is cut off";
  return "libhdf5 says " + Quoted(last_error);
}

// Runs `work` in the child, and sends its result or its Error. Any other exception ends the child,
// since it must not unwind into the parent's code.
// NOLINTNEXTLINE(bugprone-exception-escape)
[[noreturn]] void RunChild(int socket, const ReadableFile& file,
                           const std::function<std::string(ConfinedFile&)>& work) noexcept {
  Confine();
  ConfinedFile input(socket, file.path(), file.info().size_bytes);
  input.NoteProgress();
  Request::Kind kind = Request::Kind::kResult;
  std::string answer;
  try {
    CheckHdf5(H5Eset_auto2(H5E_DEFAULT, KeepLastError, &input.last_error()));
    CheckHdf5(H5PLset_loading_state(0));
    CheckHdf5(H5Lunregister(H5L_TYPE_EXTERNAL));
    answer = work(input);
  } catch (const Error& error) {
    const bool valid = error.kind() == ErrorKind::kUnsupported;
    kind = valid ? Request::Kind::kUnsupported : Request::Kind::kDamaged;
    answer = error.kind() == ErrorKind::kIo ? DescribeLastError(input.last_error())
                                            : std::string(error.message());
  }
  if (Send(socket, {kind, 0, std::ssize(answer)})) Send(socket, AsBytes(answer));
  _exit(0);
}

class Child {
 public:
  Child(const ReadableFile& file, const std::function<std::string(ConfinedFile&)>& work) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) Refuse(file, errno);
    socket_ = ends[0];
    pid_ = fork();
    const int cause = errno;
    if (pid_ <= 0) close(ends[0]);
    if (pid_ == 0) RunChild(ends[1], file, work);
    close(ends[1]);
    if (pid_ < 0) Refuse(file, cause);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  // The child ends when it finds the socket shut, or runs out of time.
  ~Child() {
    shutdown(socket_, SHUT_RDWR);
    close(socket_);
    while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  int socket() const { return socket_; }

 private:
  [[noreturn]] static void Refuse(const ReadableFile& file, int cause) {
    Fail(ErrorKind::kIo, "{}: cannot start the process that reads HDF5 metadata: {}.", file.path(),
         std::generic_category().message(cause));
  }

  int socket_ = -1;
  pid_t pid_ = -1;
};

bool ServeRead(int socket, const ReadableFile& file, const Request& request) {
  if (request.offset < 0 || request.size_bytes > kStepBytes) return false;
  std::string bytes(request.size_bytes, '\0');
  if (request.offset < file.info().size_bytes) file.Read(request.offset, AsMutableBytes(bytes));
  return Send(socket, AsBytes(bytes));
}

}  // namespace

ConfinedFile::ConfinedFile(int socket, std::string path, int64_t size_bytes)
    : socket_(socket),
      path_(std::move(path)),
      input_{size_bytes, [this](int64_t offset, MutableByteSpan out) { Read(offset, out); }} {}

void ConfinedFile::NoteProgress() const {
  // One call of the library may go through a whole index, which can grow with the file.
  const itimerval timer{.it_value = {.tv_sec = 3 + input_.size_bytes / (16 * kMiB)}};
  setitimer(ITIMER_PROF, &timer, nullptr);
}

std::optional<Range> ConfinedFile::Locate(const std::function<void(void*)>& read) {
  located_.reset();
  read(&dummy_buffer_);
  return located_;
}

void ConfinedFile::Read(int64_t offset, MutableByteSpan out) {
  if (out.data() == &dummy_buffer_) {
    located_ = Range{offset, offset + std::ssize(out)};
    return;
  }
  while (!out.empty()) {
    const int64_t size = std::min(std::ssize(out), kStepBytes);
    if (!Send(socket_, {Request::Kind::kRead, offset, size}) || !Receive(socket_, out.first(size)))
      _exit(1);
    offset += size;
    out = out.subspan(size);
  }
}

std::string RunConfined(const ReadableFile& file,
                        const std::function<std::string(ConfinedFile&)>& work) {
  const Child child(file, work);
  Request request;
  while (Receive(child.socket(), std::as_writable_bytes(std::span(&request, 1))) &&
         request.size_bytes >= 0 && request.size_bytes <= kMemoryBytes) {
    if (request.kind == Request::Kind::kRead) {
      if (!ServeRead(child.socket(), file, request)) break;
      continue;
    }
    std::string answer(request.size_bytes, '\0');
    if (!Receive(child.socket(), AsMutableBytes(answer))) break;
    if (request.kind == Request::Kind::kResult) return answer;
    const bool valid = request.kind == Request::Kind::kUnsupported;
    throw Error(valid ? ErrorKind::kUnsupported : ErrorKind::kCorrupt, Printable(answer));
  }
  Fail(ErrorKind::kCorrupt, "libhdf5 crashes on it, or runs out of time or memory");
}

}  // namespace shardkeep
