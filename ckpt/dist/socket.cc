#include "ckpt/dist/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <filesystem>
#include <memory>
#include <system_error>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/interruption.h"

namespace shardkeep {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

// A connection that times out reports the last complaint of a router, if there was one.
bool MeansSilence(int error_number) {
  return error_number == ETIMEDOUT || error_number == EHOSTUNREACH || error_number == EHOSTDOWN ||
         error_number == ENETUNREACH || error_number == ENETDOWN;
}

[[noreturn]] void FailWith(int error_number) {
  const std::string cause = std::generic_category().message(error_number);
  if (MeansSilence(error_number)) throw Error(ErrorKind::kNotFound, cause);
  throw Error(error_number == EADDRINUSE ? ErrorKind::kAlreadyExists : ErrorKind::kIo, cause);
}

int Checked(int result) {
  if (result < 0) FailWith(errno);
  return result;
}

void SetOption(int fd, int level, int name, int value) {
  setsockopt(fd, level, name, &value, sizeof value);
}

void ProbeWhileIdle(int fd, std::chrono::seconds limit) {
  const std::chrono::seconds interval = ProbeInterval(limit);
  SetOption(fd, IPPROTO_TCP, TCP_KEEPIDLE, static_cast<int>(interval.count()));
  SetOption(fd, IPPROTO_TCP, TCP_KEEPINTVL, static_cast<int>(interval.count()));
  SetOption(fd, IPPROTO_TCP, TCP_KEEPCNT, static_cast<int>(limit / interval) - 1);
  SetOption(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

const sockaddr* AddressOf(const Endpoint& endpoint) {
  return reinterpret_cast<const sockaddr*>(&endpoint.address);
}

// Waits for an event on one of `sockets`. Returns false if the deadline passed first.
bool Poll(std::span<pollfd> sockets, const Deadline& deadline) {
  InterruptTimer timer;
  do {
    timer.CheckIfDue();
    const Timeout wait =
        std::min<Timeout>({deadline.left(), timer.next().left(), std::chrono::hours(1)});
    const int ready = poll(sockets.data(), sockets.size(), static_cast<int>(wait.count()));
    if (ready > 0) return true;
    if (ready < 0 && errno != EINTR) FailWith(errno);
  } while (!deadline.passed());
  return false;
}

void Await(int fd, int16_t events, const Deadline& deadline) {
  pollfd socket{.fd = fd, .events = events};
  if (!Poll({&socket, 1}, deadline)) Fail(ErrorKind::kTimeout, "no answer");
}

}  // namespace

std::string Endpoint::host() const {
  std::array<char, NI_MAXHOST> text = {};
  getnameinfo(AddressOf(*this), length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  constexpr std::string_view kMapped = "::ffff:";
  std::string_view name = text.data();
  if (name.starts_with(kMapped) && name.find('.') != std::string_view::npos) {
    name.remove_prefix(kMapped.size());
  }
  return std::string(name);
}

int Endpoint::port() const {
  return ntohs(address.ss_family == AF_INET ? LoadScalar<sockaddr_in>(&address).sin_port
                                            : LoadScalar<sockaddr_in6>(&address).sin6_port);
}

bool Endpoint::is_loopback() const {
  const std::string name = host();
  return name.starts_with("127.") || name == "::1";
}

std::vector<Endpoint> Resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int code = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first)) {
    throw Error(ErrorKind::kIo, gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<Endpoint> endpoints;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    Endpoint& endpoint = endpoints.emplace_back();
    std::memcpy(&endpoint.address, each->ai_addr, each->ai_addrlen);
    endpoint.length = each->ai_addrlen;
  }
  return endpoints;
}

std::string Hostname() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  gethostname(name.data(), name.size());
  return name.data();
}

std::chrono::seconds ProbeInterval(std::chrono::seconds limit) {
  constexpr int kProbes = 12;
  return std::max(limit / kProbes, std::chrono::seconds(1));
}

void ProbeConnectionsFrom(const Endpoint& local, std::chrono::seconds limit) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end; entry != end;
       entry.increment(error)) {
    const auto fd = static_cast<int>(ParseDecimal(entry->path().filename().native()).value_or(-1));
    Endpoint own{.length = sizeof own.address};
    if (getsockname(fd, reinterpret_cast<sockaddr*>(&own.address), &own.length) == 0 &&
        own.address.ss_family == local.address.ss_family && own.port() == local.port() &&
        own.host() == local.host()) {
      ProbeWhileIdle(fd, limit);
    }
  }
}

Socket::Socket(int fd) : fd_(Checked(fd)) { SetOption(fd_, IPPROTO_TCP, TCP_NODELAY, 1); }

Socket::~Socket() {
  if (is_open()) close(fd_);
}

Socket Socket::Connect(std::span<const Endpoint> endpoints, const Deadline& deadline) {
  for (size_t i = 0;; ++i) {
    const Endpoint& endpoint = endpoints[i];
    const auto untried = static_cast<int64_t>(endpoints.size() - i);
    try {
      Socket socket(::socket(endpoint.address.ss_family, SOCK_STREAM | kSocketFlags, 0));
      // Without this, the port that this end is given could keep a listener from starting.
      SetOption(socket.fd_, SOL_SOCKET, SO_REUSEADDR, 1);
      if (connect(socket.fd_, AddressOf(endpoint), endpoint.length) != 0) {
        if (errno != EINPROGRESS) FailWith(errno);
        Await(socket.fd_, POLLOUT, Deadline(deadline.left() / untried));
        int error_number = 0;
        socklen_t length = sizeof error_number;
        Checked(getsockopt(socket.fd_, SOL_SOCKET, SO_ERROR, &error_number, &length));
        if (error_number != 0) FailWith(error_number);
      }
      // While nothing listens on a port of this host, TCP may connect a socket to itself.
      const Endpoint local = socket.local();
      if (local.port() == endpoint.port() && local.host() == endpoint.host()) {
        FailWith(ECONNREFUSED);
      }
      return socket;
    } catch (const Error&) {
      if (untried == 1) throw;
    }
  }
}

Socket Socket::Listen(const Endpoint& endpoint) {
  Socket socket(::socket(endpoint.address.ss_family, SOCK_STREAM | kSocketFlags, 0));
  SetOption(socket.fd_, SOL_SOCKET, SO_REUSEADDR, 1);
  if (endpoint.address.ss_family == AF_INET6) SetOption(socket.fd_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  Checked(bind(socket.fd_, AddressOf(endpoint), endpoint.length));
  Checked(listen(socket.fd_, SOMAXCONN));
  return socket;
}

void Socket::AwaitAny(std::span<const Socket* const> sockets, const Deadline& deadline) {
  std::vector<pollfd> list;
  list.reserve(sockets.size());
  for (const Socket* socket : sockets) list.push_back({.fd = socket->fd_, .events = POLLIN});
  Poll(list, deadline);
}

Endpoint Socket::local() const {
  Endpoint endpoint{.length = sizeof endpoint.address};
  Checked(getsockname(fd_, reinterpret_cast<sockaddr*>(&endpoint.address), &endpoint.length));
  return endpoint;
}

void Socket::KeepAlive(std::chrono::seconds limit) const {
  ProbeWhileIdle(fd_, limit);
  SetOption(fd_, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(Timeout(limit).count()));
}

bool Socket::HasUnansweredProbes() const {
  tcp_info info = {};
  socklen_t length = sizeof info;
  return getsockopt(fd_, IPPROTO_TCP, TCP_INFO, &info, &length) == 0 && info.tcpi_probes > 0;
}

void Socket::Shutdown() const { shutdown(fd_, SHUT_RDWR); }

Socket::State Socket::TakeState() const {
  char byte = 0;
  const ssize_t count = recv(fd_, &byte, 1, MSG_PEEK);
  if (count >= 0) return count > 0 ? State::kReadable : State::kClosed;
  if (errno == EAGAIN || errno == EINTR) return State::kIdle;
  if (errno == EPIPE) return State::kClosed;
  return errno == ECONNRESET ? State::kReset : State::kSilent;
}

void Socket::WriteIfPossible(std::string_view bytes) const {
  send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

std::optional<Socket> Socket::Accept() const {
  const int fd = accept4(fd_, nullptr, nullptr, kSocketFlags);
  if (fd < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) return std::nullopt;
  return Socket(fd);
}

bool Socket::PeerHasClosed() const {
  pollfd socket{.fd = fd_, .events = POLLRDHUP};
  return Poll({&socket, 1}, Deadline(Timeout(0)));
}

void Socket::ReadAvailable(std::string& into, size_t size_bytes) const {
  std::array<char, 4096> buffer;
  while (into.size() < size_bytes) {
    const ssize_t count =
        recv(fd_, buffer.data(), std::min(buffer.size(), size_bytes - into.size()), 0);
    if (count == 0) Fail(ErrorKind::kIo, "the connection was closed");
    if (count < 0 && errno == EAGAIN) return;
    if (count < 0 && errno != EINTR) FailWith(errno);
    if (count > 0) into.append(buffer.data(), count);
  }
}

void Socket::Write(std::string_view bytes, const Deadline& deadline) const {
  while (!bytes.empty()) {
    const ssize_t count = send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {
      Await(fd_, POLLOUT, deadline);
    } else if (errno != EINTR) {
      FailWith(errno);
    }
  }
}

std::string Socket::Read(size_t size_bytes, const Deadline& deadline) const {
  std::string bytes;
  while (bytes.size() < size_bytes) {
    Await(fd_, POLLIN, deadline);
    ReadAvailable(bytes, size_bytes);
  }
  return bytes;
}

std::string Socket::ReadString(const Deadline& deadline) const {
  const auto size_bytes = ReadScalar<uint64_t>(deadline);
  if (size_bytes > 64 * kKiB) Fail(ErrorKind::kIo, "the answer makes no sense");
  return Read(size_bytes, deadline);
}

}  // namespace shardkeep
