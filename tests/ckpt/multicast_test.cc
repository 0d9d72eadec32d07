#include "ckpt/dist/multicast.h"

#include <algorithm>
#include <bit>
#include <set>

#include <fmt/core.h>

#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

constexpr Timeout kMulticastPatience = std::chrono::minutes(1);

// Lets a rank talk only to the peers that MulticastPeers lists, and can damage what it receives.
class RestrictedChannel final : public PeerChannel {
 public:
  explicit RestrictedChannel(Communicator& ranks)
      : PeerChannel(ranks.rank(), std::vector<int>(ranks.size())),
        inner_(ranks.OpenChannel(kMulticastPatience)),
        peers_(MulticastPeers(rank(), size())) {}

  void Cancel() override { inner_->Cancel(); }

  size_t damaged_size = 0;  // A bit flips in each transfer of this size that arrives.

 private:
  void Transfer(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                const Deadline&) override {
    for (const Outgoing& send : sends) EXPECT_THAT(peers_, ::testing::Contains(send.to));
    inner_->Exchange(sends, receives, kMulticastPatience);
    for (const Incoming& receive : receives) {
      if (receive.bytes.size() == damaged_size) receive.bytes.back() ^= std::byte{1};
    }
  }
  void Abandon() override {}

  std::unique_ptr<PeerChannel> inner_;
  std::vector<int> peers_;
};

Packet PacketOf(uint32_t audience, const std::string& text, BufferPool& pool) {
  Packet packet(audience, std::ssize(text), pool);
  std::ranges::copy(AsBytes(text), packet.bytes().begin());
  packet.Seal();
  return packet;
}

TEST(MulticastTest, EachPacketReachesExactlyItsAudience) {
  for (const int count : {2, 3, 4, 5, 6, 7, 9, 11, 13, 16, 17}) {
    SCOPED_TRACE(fmt::format("{} ranks", count));
    Random random(count);
    std::vector<Runs> audiences(6);
    for (size_t i = 0; i < audiences.size(); ++i) {
      const int64_t certain = random.Between(0, count - 1);
      for (int rank = 0; rank < count; ++rank) {
        if (rank == certain || random.OneIn(1 + 2 * static_cast<int64_t>(i)))
          audiences[i].Append(rank);
      }
    }
    std::vector<std::vector<std::pair<uint32_t, std::string>>> sent(count);
    std::vector<std::multiset<std::string>> expected(count);
    for (auto& packets : sent) {
      for (int64_t left = random.OneIn(3) ? 0 : random.Between(1, 60); left > 0; --left) {
        const auto& [audience, text] = packets.emplace_back(
            random.Between(0, 5), random.Bytes(random.OneIn(40) ? 200'000 : random.Between(1, 9)));
        for (int64_t i = 0; i < audiences[audience].size(); ++i)
          expected[audiences[audience][i]].insert(text);
      }
    }
    RunRanks(count, [&](const Context& context, int rank) {
      BufferPool pool;
      RestrictedChannel channel(*context.communicator);
      std::multiset<std::string> received;
      const auto produce = [&] {
        std::vector<Packet> packets;
        for (; packets.size() < 45 && !sent[rank].empty(); sent[rank].pop_back())
          packets.push_back(PacketOf(sent[rank].back().first, sent[rank].back().second, pool));
        return packets;
      };
      const auto consume = [&](ByteSpan bytes) {
        received.emplace(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      };
      EXPECT_TRUE(
          Multicast(channel, audiences, {produce, consume}, pool, kMulticastPatience).is_complete);
      EXPECT_TRUE(received == expected[rank]) << rank;
    });
  }
}

TEST(MulticastTest, PeersAreMutualAndGrowWithLogN) {
  for (const int count : {2, 3, 24, 32, 1000, 1025}) {
    const int dimensions = std::bit_width(static_cast<unsigned>(count - 1));
    for (int rank = 0; rank < count; ++rank) {
      const std::vector<int> peers = MulticastPeers(rank, count);
      ASSERT_LE(std::ssize(peers), 2 * dimensions);
      for (const int peer : peers)
        ASSERT_THAT(MulticastPeers(peer, count), ::testing::Contains(rank));
    }
  }
}

// All ranks send to one, which takes its packets at the pace of one connection.
TEST(MulticastTest, SendersAreHeldBackByTheirReceiver) {
  constexpr int kRanks = 8;
  const std::vector<Runs> audiences = {Runs::Of({5})};
  for (const int each : {500, 2000}) {
    std::atomic<int> under_way = 0;
    int most = 0;
    RunRanks(kRanks, [&](const Context& context, int) {
      BufferPool pool;
      RestrictedChannel channel(*context.communicator);
      int left = each;
      const auto produce = [&] {
        std::vector<Packet> packets;
        for (; packets.size() < 50 && left > 0; --left, ++under_way)
          packets.push_back(PacketOf(0, "x", pool));
        return packets;
      };
      const auto consume = [&](ByteSpan) { most = std::max(most, under_way--); };
      Multicast(channel, audiences, {produce, consume}, pool, kMulticastPatience);
    });
    EXPECT_EQ(under_way, 0);
    EXPECT_LE(most, 1000);
  }
}

TEST(MulticastTest, DamageOnTheWayStopsAllRanks) {
  constexpr int kRanks = 6;
  const std::vector<Runs> audiences = {Runs::Of({0, 1, 2, 3, 4, 5})};
  const auto job = [&](const Context& context, int rank) {
    BufferPool pool;
    RestrictedChannel channel(*context.communicator);
    if (rank == 4) channel.damaged_size = 5;
    // The ranks would go on for ever, unless the failure stops them.
    const MulticastEnds ends{[&] { return std::vector{PacketOf(0, "right", pool)}; },
                             [](ByteSpan bytes) { EXPECT_EQ(bytes.back(), std::byte{'t'}); }};
    const MulticastOutcome outcome = Multicast(channel, audiences, ends, pool, kMulticastPatience);
    EXPECT_FALSE(outcome.is_complete);
    context.group().OnAll([&] {
      if (outcome.failure) std::rethrow_exception(outcome.failure);
    });
  };
  EXPECT_TRUE(Says(RanksError(kRanks, job), ErrorKind::kIo, {"passed on", "checksum"}));
}

}  // namespace
}  // namespace shardkeep::testing
