// Detects the loss of a whole host in a job that runs over Gloo.
#pragma once

#include <atomic>
#include <chrono>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "ckpt/dist/socket.h"

namespace shardkeep {

// A connection between two ranks, and who is at its other end.
struct RankConnection {
  Socket socket;
  int rank = 0;
  std::string hostname;
};

// Returns the error message for a connection whose other host has been silent for `host_timeout`.
std::string DescribeSilentHost(const RankConnection& connection, std::chrono::seconds host_timeout);

// Notices that a host of the job has vanished without closing its connections.
//
// It keeps idle connections to the rank's parent and children in the tree, and has the kernel probe
// them. The other host's kernel answers, so a rank that is busy or stopped is never taken for lost.
// A rank passes what it finds or hears on to its other connections, so the news reaches all ranks
// on its side of the lost host. Gloo's own connections would not do, because TCP sends no probes
// while data is under way.
class HostWatch {
 public:
  explicit HostWatch(std::chrono::seconds host_timeout) : host_timeout_(host_timeout) {}
  HostWatch(const HostWatch&) = delete;
  HostWatch& operator=(const HostWatch&) = delete;
  ~HostWatch();  // The other ranks do not take the destruction for a lost host.

  // Starts to watch `connections`. Call it at most once, before another thread uses the watch.
  void Start(std::vector<RankConnection> connections);

  std::chrono::seconds host_timeout() const { return host_timeout_; }

  // Returns the error message once a host is lost. A loss is final.
  std::optional<std::string> loss() const;

  // Returns a token whose stop is requested when a host is lost.
  std::stop_token loss_token() const { return lost_.get_token(); }

  // Returns `loss()`, after a short wait for news that may be on its way. Call it when another rank
  // has gone, since that rank may just have heard of the loss first.
  std::optional<std::string> AwaitLoss() const;

 private:
  void Watch();
  std::optional<std::string> AwaitVerdict() const;

  std::chrono::seconds host_timeout_;
  std::vector<RankConnection> connections_;
  std::string message_;  // The message is written once, before `lost_` is set.
  std::stop_source lost_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace shardkeep
