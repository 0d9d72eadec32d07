// TCP for the rendezvous and the HostWatch. Nothing here waits past its deadline, or raises
// SIGPIPE. An InterruptCheck can end any wait.
#pragma once

#include <sys/socket.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/dist/deadline.h"

namespace shardkeep {

// An IPv4 or IPv6 address, and a port.
struct Endpoint {
  sockaddr_storage address = {};
  socklen_t length = 0;

  // Returns the numeric address. An IPv4 address that is mapped into IPv6 is given as IPv4.
  std::string host() const;
  int port() const;
  bool is_loopback() const;
};

// Looks up `host`, and returns at least one endpoint. Throws Error (kIo) if the name is not known.
// Only the resolver's own time-outs apply.
std::vector<Endpoint> Resolve(const std::string& host, int port);

// Returns the name of this host.
std::string Hostname();

// Returns the pause between the probes that find out, within `limit`, that a host is silent.
std::chrono::seconds ProbeInterval(std::chrono::seconds limit);

// Makes the kernel probe this process's TCP connections from `local` while they are idle, and break
// each once its other host has been silent for about `limit`. Does nothing without /proc.
void ProbeConnectionsFrom(const Endpoint& local, std::chrono::seconds limit);

// A TCP socket. Methods throw an Error whose message is only the cause: kTimeout when the deadline
// passes, kNotFound if the other host is silent or cannot be reached, kAlreadyExists if the address
// is in use, and kIo otherwise.
class Socket {
 public:
  enum class State : uint8_t {
    kIdle,
    kReadable,
    kClosed,  // The other end has closed the connection, or its process has ended.
    kReset,   // The other host does not know the connection.
    kSilent,  // The other host has stopped answering.
  };

  Socket() = default;
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Socket();

  // Tries each of `endpoints` once, and returns the first connection that succeeds.
  static Socket Connect(std::span<const Endpoint> endpoints, const Deadline& deadline);

  // Listens on `endpoint`, or on a free port if its port is 0. Throws Error (kAlreadyExists) if the
  // port is taken.
  static Socket Listen(const Endpoint& endpoint);

  // Returns when one of `sockets` can be read or accept a connection, or the deadline passes.
  static void AwaitAny(std::span<const Socket* const> sockets, const Deadline& deadline);

  bool is_open() const { return fd_ >= 0; }
  Endpoint local() const;

  // Breaks the connection once the other host has been silent for `limit`, whether it is idle or
  // not. That suits only small messages, since a reader that lets its buffer fill counts as silent.
  void KeepAlive(std::chrono::seconds limit) const;
  bool HasUnansweredProbes() const;

  // Ends the connection, and wakes any thread that waits for it.
  void Shutdown() const;

  // The next five methods do not wait.
  State TakeState() const;  // After TakeState has returned kReset or kSilent, the state is kClosed.
  void WriteIfPossible(std::string_view bytes) const;
  std::optional<Socket> Accept() const;
  bool PeerHasClosed() const;
  // Appends the bytes that have arrived to `into`, until it has `size_bytes`.
  void ReadAvailable(std::string& into, size_t size_bytes) const;

  void Write(std::string_view bytes, const Deadline& deadline) const;
  std::string Read(size_t size_bytes, const Deadline& deadline) const;
  template <typename T>
  T ReadScalar(const Deadline& deadline) const {
    return LoadScalar<T>(Read(sizeof(T), deadline).data());
  }
  // Reads a string of up to 64 KiB that AppendString has encoded.
  std::string ReadString(const Deadline& deadline) const;

 private:
  explicit Socket(int fd);

  int fd_ = -1;
};

// Appends to `to` the length of `bytes` in 64 bits, and then the bytes.
inline void AppendString(std::string& to, std::string_view bytes) {
  AppendScalar<uint64_t>(to, bytes.size());
  to += bytes;
}

}  // namespace shardkeep
