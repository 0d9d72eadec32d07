#include "ckpt/dist/watch_links.h"

#include <array>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/random_id.h"
#include "ckpt/dist/descriptors.h"
#include "ckpt/dist/gloo_link.h"

namespace shardkeep {
namespace {

// What a rank sends to a neighbour in the tree, ahead of its hostname and its Gloo address.
struct Invitation {
  uint64_t token = 0;  // A child says this first, which tells it from any other caller.
  int32_t port = 0;    // The port that the child is to call, or 0 for none.
  uint32_t hostname_bytes = 0;
};

RankConnection CallParent(int parent, std::string hostname, std::string_view address,
                          const Invitation& invitation, const Deadline& deadline) {
  Socket socket =
      Socket::Connect(Resolve(EndpointOfGlooAddress(address).host(), invitation.port), deadline);
  std::string token;
  AppendScalar(token, invitation.token);
  socket.Write(token, deadline);
  return {std::move(socket), parent, std::move(hostname)};
}

// Returns the next caller and the token that it says, or nothing if it says none soon.
std::optional<std::pair<Socket, uint64_t>> AwaitCaller(const Socket& listener,
                                                       const Deadline& deadline) {
  constexpr std::chrono::seconds kLongestSilence(30);
  if (deadline.passed()) Fail(ErrorKind::kTimeout, "no answer");
  Socket::AwaitAny(std::array{&listener}, deadline);
  std::optional<Socket> caller = listener.Accept();
  if (!caller) return std::nullopt;
  try {
    const auto token = caller->ReadScalar<uint64_t>(deadline.Within(kLongestSilence));
    return std::pair(std::move(*caller), token);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kCancelled) throw;
    return std::nullopt;
  }
}

}  // namespace

RankMessages ExchangeAndWatch(int rank, RankMessages addresses,
                              const std::function<RankMessages(const RankMessages&)>& exchange,
                              HostWatch& watch, const Deadline& deadline) {
  const Endpoint own = EndpointOfGlooAddress(addresses.begin()->second);
  const bool has_children = addresses.rbegin()->first > rank;
  Socket listener;
  if (!own.is_loopback()) {
    RequireDescriptors(static_cast<int>(addresses.size()) + kSpareDescriptors);
    if (has_children) listener = Socket::Listen(Resolve(own.host(), 0).front());
  }

  const std::string hostname = Hostname();
  std::map<uint64_t, int> awaited;  // The children that have yet to call, by their tokens.
  for (auto& [peer, address] : addresses) {
    Invitation invitation{.hostname_bytes = static_cast<uint32_t>(hostname.size())};
    if (peer > rank && listener.is_open()) {
      invitation.token = RandomId();
      invitation.port = listener.local().port();
      awaited[invitation.token] = peer;
    }
    std::string head;
    AppendScalar(head, invitation);
    address.insert(0, head + hostname);
  }
  addresses = exchange(addresses);

  const Deadline limit = deadline.Within(kLongestConnect);
  std::vector<RankConnection> connections;
  std::map<int, std::string> hostnames;
  int blamed = rank;
  try {
    for (auto& [peer, address] : addresses) {
      blamed = peer;
      if (address.size() < sizeof(Invitation)) Fail(ErrorKind::kIo, "its address makes no sense");
      const auto invitation = LoadScalar<Invitation>(address.data());
      hostnames[peer] = address.substr(sizeof invitation, invitation.hostname_bytes);
      address.erase(0, sizeof invitation + invitation.hostname_bytes);
      if (invitation.port != 0)
        connections.push_back(CallParent(peer, hostnames[peer], address, invitation, limit));
    }
    while (!awaited.empty()) {
      blamed = awaited.begin()->second;
      auto caller = AwaitCaller(listener, limit);
      if (!caller) continue;
      if (const auto child = awaited.extract(caller->second)) {
        connections.push_back(
            {std::move(caller->first), child.mapped(), hostnames[child.mapped()]});
      }
    }
  } catch (const Error& error) {
    throw Error(ErrorKind::kTimeout, DescribeFailedConnect(rank, blamed, error));
  }
  if (!connections.empty()) watch.Start(std::move(connections));
  return addresses;
}

}  // namespace shardkeep
