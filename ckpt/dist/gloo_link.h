// Connections through Gloo's TCP transport. They are compiled only when Shardkeep is built with
// Gloo. Failures are thrown as any kind of std::exception.
#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "ckpt/dist/communicator.h"
#include "ckpt/dist/signal_shield.h"
#include "ckpt/dist/socket.h"

namespace gloo::transport {
class Context;
class Device;
class Pair;
class UnboundBuffer;
}  // namespace gloo::transport

namespace shardkeep {

// When links connect, all ranks are known to be there, so only a firewall or a dead rank takes
// longer than this.
inline constexpr Timeout kLongestConnect = std::chrono::minutes(2);

// Gloo's event thread, which lives as long as any link uses it.
using GlooDevice = std::shared_ptr<gloo::transport::Device>;

// Loads Gloo, if that has not happened yet. Throws Error (kUnsupported) if it is not installed,
// and as RequireDescriptors does.
void LoadGloo();

// Starts Gloo's event thread. Links will listen on `interface` if that is not empty, and otherwise
// on the address `host`.
GlooDevice OpenGlooDevice(const std::string& host, const std::string& interface);

// Returns a Gloo context of two ranks, whose one pair listens for `peer`, which is 0 or 1. The
// pairs of a larger context would share a lock and their failures. Throws as RequireDescriptors
// does.
std::shared_ptr<gloo::transport::Context> CreateGlooPair(const GlooDevice& device, int peer,
                                                         Timeout connect_timeout);

// Returns the address and the port at which a pair with the Gloo address `address` listens.
Endpoint EndpointOfGlooAddress(std::string_view address);

// Connects `pair` to the one at `address`. If that host falls silent the connection breaks in the
// end, but well after `host_timeout`, so that a HostWatch can name the host first. An
// InterruptCheck can end the wait.
void ConnectGlooPair(gloo::transport::Pair& pair, std::string_view address,
                     std::chrono::seconds host_timeout);

// Returns the error message for `rank`, whose connection to `peer` failed with `error`.
std::string DescribeFailedConnect(int rank, int peer, const std::exception& error);

// A stream of bytes in each direction between two ranks. One thread may read while another writes;
// both must hold a SignalShield.
class GlooLink {
 public:
  // Starts to listen. Exactly one of the two ends must pass true for `is_first`.
  GlooLink(const GlooDevice& device, bool is_first, Timeout connect_timeout);
  GlooLink(const GlooLink&) = delete;
  GlooLink& operator=(const GlooLink&) = delete;
  ~GlooLink();  // The destructor does not wait for the other end. What was flushed still arrives.

  // Each end must pass the address() of the other to Connect.
  std::string address() const;
  void Connect(std::string_view address, std::chrono::seconds host_timeout);

  // Read, Write and Flush wait until they are done or interrupted. Read also throws once the other
  // end has gone.
  void Read(std::span<char> bytes);
  void Write(std::string_view bytes);
  void Flush();

  // Makes the reading and the writing thread throw. Any thread may call it.
  void Interrupt();

 private:
  // Bytes travel in frames, each of which starts with its size.
  struct Frame {
    std::unique_ptr<char[]> memory;
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
    size_t at = 0;
    size_t end = 0;
  };

  void ReceiveFrame();

  int peer_;
  std::shared_ptr<gloo::transport::Context> context_;
  Frame in_;
  Frame out_;
  bool watches_for_close_ = false;
};

}  // namespace shardkeep
