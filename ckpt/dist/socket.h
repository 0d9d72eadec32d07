// TCP for the rendezvous. Nothing here waits past its deadline, or raises SIGPIPE.
#pragma once

#include <sys/socket.h>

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

  std::string host() const;  // In digits; an IPv4 address that is mapped into IPv6 as IPv4.
  int port() const;
  bool is_loopback() const;
};

// At least one endpoint. Throws Error (kIo) if the name is not known. Only the resolver's own
// time-outs apply.
std::vector<Endpoint> Resolve(const std::string& host, int port);

// Calls throw Error: kTimeout when the deadline passes, and kIo with a bare cause otherwise.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Socket();

  // Tries each of `endpoints` once.
  static Socket Connect(std::span<const Endpoint> endpoints, const Deadline& deadline);

  // Port 0 takes a free one. Throws Error (kAlreadyExists) if the port is taken.
  static Socket Listen(const Endpoint& endpoint);

  // Returns when one of `sockets` can be read or accept a connection, or the deadline passes.
  static void AwaitAny(std::span<const Socket* const> sockets, const Deadline& deadline);

  bool is_open() const { return fd_ >= 0; }
  Endpoint local() const;

  // These do not wait.
  std::optional<Socket> Accept() const;
  bool PeerHasClosed() const;
  void ReadAvailable(std::string& into, size_t size_bytes) const;  // Until `into` has that size.

  void Write(std::string_view bytes, const Deadline& deadline) const;
  std::string Read(size_t size_bytes, const Deadline& deadline) const;
  template <typename T>
  T ReadScalar(const Deadline& deadline) const {
    return LoadScalar<T>(Read(sizeof(T), deadline).data());
  }
  std::string ReadString(const Deadline& deadline) const;  // What AppendString made, to 64 KiB.

 private:
  explicit Socket(int fd);

  int fd_ = -1;
};

// Appends the length in 64 bits, then the bytes.
inline void AppendString(std::string& to, std::string_view bytes) {
  AppendScalar<uint64_t>(to, bytes.size());
  to += bytes;
}

}  // namespace shardkeep
