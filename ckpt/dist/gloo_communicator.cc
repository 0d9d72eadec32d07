#include "ckpt/dist/gloo_communicator.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <numeric>
#include <utility>

#include "ckpt/base/bytes.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/gloo_channel.h"
#include "ckpt/dist/host_watch.h"
#include "ckpt/dist/rank_tree.h"
#include "ckpt/dist/rendezvous.h"
#include "ckpt/dist/watch_links.h"

namespace shardkeep {
namespace {

using Parts = RankTree::Parts;
using Exchange = std::function<RankMessages(const RankMessages&)>;

enum class Call : uint8_t {
  kConnect,
  kGather,
  kBroadcast,
  kAllReduce,
  kSplit,
  kExchange,
  kChannel
};

// Returns a number that holds all that the ranks of a call must agree on.
uint64_t Tag(Call call, uint64_t argument = 0) {
  return argument << 8 | static_cast<uint64_t>(call);
}

void Concatenate(Parts& into, Parts& from) { std::ranges::move(from, std::back_inserter(into)); }

// Returns a list of one part. Unlike a list in braces, this does not copy it.
Parts OnePart(std::string part) {
  Parts parts;
  parts.push_back(std::move(part));
  return parts;
}

uint64_t Reduce(Reduction reduction, uint64_t a, uint64_t b) {
  switch (reduction) {
    case Reduction::kSum:
      return a + b;
    case Reduction::kMin:
      return std::min(a, b);
    case Reduction::kOr:
      return a | b;
    case Reduction::kXor:
      break;
  }
  return a ^ b;
}

// Returns `error`, with `rank` in its message if it is a failure of that rank's own. Every kTimeout
// names its ranks already.
Error Attributed(const Error& error, int rank) {
  if (error.kind() == ErrorKind::kTimeout) return error;
  return {error.kind(), fmt::format("rank {}: {}", rank, error.message()), error.remedies()};
}

struct Choice {
  int color = 0;
  int key = 0;
};

struct Envelope {
  int from = 0;  // The sender's rank in the new communicator.
  int to = 0;    // The receiver's rank in the communicator that is being split.
};

class GlooCommunicator final : public GlooRanks {
 public:
  GlooCommunicator(GlooDevice device, std::shared_ptr<const HostWatch> watch, int rank,
                   std::vector<int> world_ranks, const Exchange& exchange, const Deadline& deadline)
      : device_(std::move(device)),
        watch_(std::move(watch)),
        rank_(rank),
        world_ranks_(std::move(world_ranks)),
        tree_(device_, *watch_, rank, world_ranks_, exchange, deadline) {
    tree_.Combine(Tag(Call::kConnect), {}, Concatenate, false, deadline);
  }

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(world_ranks_.size()); }

  void Abandon(const Error& reason) override {
    tree_.Abandon(std::string(reason.message()), reason.remedies());
  }

  std::vector<std::string> Gather(std::string message, Timeout timeout) override {
    return tree_.Combine(Tag(Call::kGather), OnePart(std::move(message)), Concatenate, false,
                         Deadline(timeout));
  }

  std::string Broadcast(std::string message, int root, Timeout timeout) override {
    Parts parts = tree_.Combine(Tag(Call::kBroadcast, root),
                                rank_ == root ? OnePart(std::move(message)) : Parts(), Concatenate,
                                true, Deadline(timeout));
    if (parts.empty()) {
      Fail(ErrorKind::kInvalidArgument, "cannot broadcast from rank {} of {}.", root, size());
    }
    return std::move(parts[0]);
  }

  void AllReduce(std::span<uint64_t> values, Reduction reduction, Timeout timeout) override {
    const auto merge = [&](Parts& into, Parts& from) {
      for (size_t at = 0; at < values.size_bytes(); at += sizeof(uint64_t)) {
        const uint64_t value = Reduce(reduction, LoadScalar<uint64_t>(&into[0][at]),
                                      LoadScalar<uint64_t>(&from[0][at]));
        std::memcpy(&into[0][at], &value, sizeof value);
      }
    };
    char* const bytes = reinterpret_cast<char*>(values.data());
    const Parts result = tree_.Combine(
        Tag(Call::kAllReduce, values.size() << 8 | static_cast<uint64_t>(reduction)),
        OnePart({bytes, bytes + values.size_bytes()}), merge, true, Deadline(timeout));
    std::ranges::copy(result[0], bytes);
  }

  std::unique_ptr<Communicator> Split(int color, int key, Timeout timeout) override {
    const Deadline deadline(timeout);
    const std::vector<int> members = MembersOf({color, key}, deadline);
    std::vector<int> world_ranks;
    world_ranks.reserve(members.size());
    for (const int member : members) world_ranks.push_back(world_ranks_[member]);

    return Connect(members, deadline, [&](const Exchange& exchange) {
      return std::make_unique<GlooCommunicator>(device_, watch_, PlaceAmong(members),
                                                std::move(world_ranks), exchange, deadline);
    });
  }

  std::unique_ptr<PeerChannel> OpenChannel(Timeout timeout) override {
    std::vector<int> others(size());
    std::iota(others.begin(), others.end(), 0);
    std::erase(others, rank_);
    return ChannelTo(others, timeout);
  }

  std::shared_ptr<PeerChannel> ConnectPeers(std::span<const int> peers, Timeout timeout) override {
    return ChannelTo(peers, timeout);
  }

 private:
  std::unique_ptr<PeerChannel> ChannelTo(std::span<const int> peers, Timeout timeout) {
    const Deadline deadline(timeout);
    // The barrier ensures that no rank listens before all are here.
    tree_.Combine(Tag(Call::kChannel), {}, Concatenate, false, deadline);
    std::vector<int> members(size());
    std::iota(members.begin(), members.end(), 0);
    return Connect(members, deadline, [&](const Exchange& exchange) {
      return ConnectGlooChannel(device_, watch_, rank_, world_ranks_, peers, exchange, deadline);
    });
  }

  // Calls `open` with the means to send messages to the other `members`. All ranks must call this
  // together.
  template <typename Open>
  std::invoke_result_t<Open, Exchange> Connect(const std::vector<int>& members,
                                               const Deadline& deadline, Open open) {
    try {
      return open(
          [&](const RankMessages& messages) { return Deliver(messages, members, deadline); });
    } catch (const Error& error) {
      tree_.Abort(std::string(Attributed(error, world_ranks_[rank_]).message()), error.remedies());
    } catch (const std::exception& error) {
      tree_.Abort(fmt::format("rank {} cannot open connections ({}). Check 'ulimit -u'.",
                              world_ranks_[rank_], error.what()));
    }
  }

  // Sends `messages`, and returns those for this rank. Both name ranks by their indices in
  // `members`. All ranks must call this together.
  RankMessages Deliver(const RankMessages& messages, const std::vector<int>& members,
                       const Deadline& deadline) {
    Parts sent;
    for (const auto& [to, text] : messages) {
      AppendScalar(sent.emplace_back(), Envelope{PlaceAmong(members), members[to]});
      sent.back() += text;
    }
    RankMessages received;
    for (const std::string& message :
         tree_.Combine(Tag(Call::kExchange), std::move(sent), Concatenate, true, deadline)) {
      const auto envelope = LoadScalar<Envelope>(message.data());
      if (envelope.to == rank_) received[envelope.from] = message.substr(sizeof envelope);
    }
    return received;
  }

  int PlaceAmong(const std::vector<int>& members) const {
    return static_cast<int>(std::ranges::find(members, rank_) - members.begin());
  }

  // Returns the ranks that chose the color of `mine`, in their new order. All ranks must call this
  // together.
  std::vector<int> MembersOf(Choice mine, const Deadline& deadline) {
    Parts parts(1);
    AppendScalar(parts[0], mine);
    parts = tree_.Combine(Tag(Call::kSplit), std::move(parts), Concatenate, true, deadline);
    const auto choice_of = [&](int rank) { return LoadScalar<Choice>(parts[rank].data()); };
    std::vector<int> members;
    for (int rank = 0; rank < size(); ++rank) {
      if (choice_of(rank).color < 0) {
        Fail(ErrorKind::kInvalidArgument, "rank {} gave Split a negative color.", rank);
      }
      if (choice_of(rank).color == mine.color) members.push_back(rank);
    }
    std::ranges::stable_sort(members, {}, [&](int rank) { return choice_of(rank).key; });
    return members;
  }

  GlooDevice device_;
  std::shared_ptr<const HostWatch> watch_;
  int rank_;
  std::vector<int> world_ranks_;
  RankTree tree_;
};

}  // namespace

std::unique_ptr<GlooRanks> ConnectGlooRanks(const Launch& launch, const std::string& host,
                                            const Exchange& exchange, const Deadline& deadline) {
  const auto watch = std::make_shared<HostWatch>(launch.host_timeout);
  std::vector<int> ranks(launch.world_size);
  std::iota(ranks.begin(), ranks.end(), 0);
  bool is_listening = false;
  const auto deliver = [&](const RankMessages& messages) {
    is_listening = true;
    return exchange(messages);
  };
  const auto deliver_and_watch = [&](const RankMessages& addresses) {
    return ExchangeAndWatch(launch.rank, addresses, deliver, *watch, deadline);
  };
  try {
    return std::make_unique<GlooCommunicator>(OpenGlooDevice(host, launch.interface), watch,
                                              launch.rank, std::move(ranks), deliver_and_watch,
                                              deadline);
  } catch (const Error& error) {
    if (is_listening) throw;
    throw Attributed(error, launch.rank);
  } catch (const std::exception& error) {
    Fail(ErrorKind::kIo,
         "rank {} cannot start Gloo ({}). Name a network interface of its host in "
         "GLOO_SOCKET_IFNAME.",
         launch.rank, error.what());
  }
}

std::unique_ptr<Communicator> StartGlooWorld(const Launch& launch, Timeout timeout) {
  if (launch.rank < 0 || launch.rank >= launch.world_size) {
    Fail(ErrorKind::kInvalidArgument, "there is no rank {} of {}.", launch.rank, launch.world_size);
  }
  if (launch.world_size == 1) return SingleProcess().Duplicate(timeout);
  LoadGloo();
  const Deadline deadline(timeout);
  Rendezvous rendezvous(launch, deadline);
  const bool is_loopback = Resolve(rendezvous.host(), 0).front().is_loopback();
  if (!is_loopback && launch.spans_hosts && launch.interface == "lo") {
    Fail(ErrorKind::kInvalidArgument,
         "GLOO_SOCKET_IFNAME is 'lo' on host {}, so rank {} would listen on a loopback address, "
         "which "
         "the job's other hosts cannot reach. Unset it, or name the network that leads to them.",
         Quoted(Hostname()), launch.rank);
  }
  Launch own = launch;
  if (is_loopback) own.interface.clear();
  try {
    return ConnectGlooRanks(own, rendezvous.host(),
                            std::bind_front(&Rendezvous::Exchange, &rendezvous), deadline);
  } catch (const Error& error) {
    rendezvous.Withdraw(error);
    throw;
  }
}

}  // namespace shardkeep
