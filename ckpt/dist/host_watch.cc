#include "ckpt/dist/host_watch.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/signal_shield.h"

namespace shardkeep {
namespace {

// Enough time for the news of a loss to reach every rank.
constexpr Timeout kNewsDelay(500);

std::string DescribeReset(const RankConnection& connection) {
  return fmt::format(
      "rank {} on host {} is lost: its connection was reset, as happens when a host has rebooted. "
      "Check that host and its network, and restart the job.",
      connection.rank, Quoted(connection.hostname));
}

}  // namespace

std::string DescribeSilentHost(const RankConnection& connection,
                               std::chrono::seconds host_timeout) {
  return fmt::format(
      "rank {} on host {} is lost: the host has not answered for {} s. Check that host and its "
      "network, and restart the job. To outlast longer outages, raise SHARDKEEP_HOST_TIMEOUT.",
      connection.rank, Quoted(connection.hostname), host_timeout.count());
}

HostWatch::~HostWatch() {
  stopping_ = true;
  for (const RankConnection& connection : connections_) connection.socket.Shutdown();
  if (thread_.joinable()) thread_.join();
}

void HostWatch::Start(std::vector<RankConnection> connections) {
  connections_ = std::move(connections);
  for (const RankConnection& connection : connections_) connection.socket.KeepAlive(host_timeout_);
  const SignalShield shield;
  thread_ = std::thread([this] { Watch(); });
}

std::optional<std::string> HostWatch::loss() const {
  if (!lost_.stop_requested()) return std::nullopt;
  return message_;
}

std::optional<std::string> HostWatch::AwaitLoss() const {
  if (connections_.empty()) return std::nullopt;
  const auto wait = [&](Timeout time) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, loss_token(), time, [] { return false; });
  };
  wait(kNewsDelay);
  // No news crosses a lost host. Each of its neighbours finds the loss by its own probes, which may
  // lag behind those of the rank that has gone.
  const auto is_in_doubt = [](const RankConnection& each) {
    return each.socket.HasUnansweredProbes();
  };
  if (std::ranges::any_of(connections_, is_in_doubt)) wait(2 * ProbeInterval(host_timeout_));
  return loss();
}

void HostWatch::Watch() {
  std::optional<std::string> verdict;
  try {
    verdict = AwaitVerdict();
  } catch (const std::exception&) {
    return;  // The other rank left in the middle of its message, which Gloo reports too.
  }
  if (!verdict || stopping_) return;
  // The other ranks are told first, because this process may end as soon as it knows.
  std::string news;
  AppendString(news, *verdict);
  for (const RankConnection& connection : connections_) connection.socket.WriteIfPossible(news);
  message_ = std::move(*verdict);
  lost_.request_stop();
}

// Waits until a host is lost, and returns the message. Returns nothing once all connections have
// been closed in good order.
std::optional<std::string> HostWatch::AwaitVerdict() const {
  std::vector<const RankConnection*> open;
  open.reserve(connections_.size());
  for (const RankConnection& connection : connections_) open.push_back(&connection);
  while (!open.empty()) {
    std::vector<const Socket*> sockets;
    sockets.reserve(open.size());
    for (const RankConnection* connection : open) sockets.push_back(&connection->socket);
    Socket::AwaitAny(sockets, Deadline(Deadline::kLongest));

    for (const RankConnection* connection : std::exchange(open, {})) {
      switch (connection->socket.TakeState()) {
        case Socket::State::kIdle:
          open.push_back(connection);
          break;
        case Socket::State::kClosed:
          break;
        case Socket::State::kReadable:
          return connection->socket.ReadString(Deadline(host_timeout_));
        case Socket::State::kReset:
          return DescribeReset(*connection);
        case Socket::State::kSilent:
          return DescribeSilentHost(*connection, host_timeout_);
      }
    }
  }
  return std::nullopt;
}

}  // namespace shardkeep
