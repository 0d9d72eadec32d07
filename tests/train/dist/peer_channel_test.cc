#include "ckpt/dist/peer_channel.h"

#include <array>

#include "tests/support/matchers.h"
#include "tests/support/random_transfers.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

constexpr Timeout kForEver = std::chrono::seconds(1'000'000'000);

void SendTo(PeerChannel& channel, int to, size_t size_bytes, Timeout timeout = kForEver) {
  const std::vector<std::byte> bytes(size_bytes);
  channel.Exchange(std::array{Outgoing{to, bytes}}, {}, timeout);
}

void ReceiveFrom(PeerChannel& channel, int from, size_t size_bytes) {
  std::vector<std::byte> bytes(size_bytes);
  channel.Exchange({}, std::array{Incoming{from, bytes}}, kForEver);
}

TEST(PeerChannelTest, TransfersArriveInOrderAndOutliveTheCommunicator) {
  RunRanks(4, [](const Context& context, int rank) {
    const auto channel = context.communicator->Split(0, -rank, kForEver)->OpenChannel(kForEver);
    EXPECT_EQ(channel->rank(), 3 - rank);
    EXPECT_TRUE(RandomTransfersArrive(*channel, 1, kForEver));
  });
}

TEST(PeerChannelTest, TwoSendsThatWaitForEachOtherTimeOutForGood) {
  RunRanks(2, [](const Context& context, int rank) {
    const auto channel = context.communicator->OpenChannel(kForEver);
    EXPECT_TRUE(Says(ErrorOf([&] { SendTo(*channel, 1 - rank, 1, Timeout(20)); }),
                     ErrorKind::kTimeout, {"waited 0.02 s"}));
    EXPECT_TRUE(Says(ErrorOf([&] { ReceiveFrom(*channel, 1 - rank, 1); }), ErrorKind::kTimeout,
                     {"lost touch earlier"}));
  });
}

TEST(PeerChannelTest, SizesMustAgree) {
  const Error error = RanksError(2, [](const Context& context, int rank) {
    const auto channel = context.communicator->OpenChannel(kForEver);
    rank == 0 ? SendTo(*channel, 1, 3) : ReceiveFrom(*channel, 0, 4);
  });
  EXPECT_TRUE(Says(error, ErrorKind::kTimeout, {"rank 0 sends 3 bytes where rank 1 expects 4"}));
}

TEST(PeerChannelTest, RankThatEndsFailsTransfersWithItEvenIfItsChannelLives) {
  std::array<std::unique_ptr<PeerChannel>, 3> channels;
  RunRanks(3, [&](const Context& context, int rank) {
    channels[rank] = context.communicator->OpenChannel(kForEver);
    if (rank == 2) return;
    rank == 0 ? SendTo(*channels[0], 1, 1) : ReceiveFrom(*channels[1], 0, 1);
    EXPECT_TRUE(Says(ErrorOf([&] { ReceiveFrom(*channels[rank], 2, 1); }), ErrorKind::kTimeout,
                     {"rank 2 has exited"}));
  });
}

TEST(PeerChannelTest, PeerMustBeAnotherRank) {
  const auto channel = SingleProcess().OpenChannel(kForEver);
  for (const int peer : {-1, 0, 1}) {
    EXPECT_EQ(ErrorOf([&] { SendTo(*channel, peer, 1); }).kind(), ErrorKind::kInvalidArgument);
  }
  channel->Exchange({}, {}, kForEver);
}

TEST(PeerChannelTest, CommunicatorThatHasNoneSaysSo) {
  const Error error = RanksError(2, [](const Context& context, int) {
    context.communicator->Communicator::OpenChannel(kForEver);
  });
  EXPECT_TRUE(Says(error, ErrorKind::kUnsupported, {"Communicator::OpenChannel"}));
}

}  // namespace
}  // namespace shardkeep::testing
