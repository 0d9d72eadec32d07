#include "tests/support/random_transfers.h"

#include <array>
#include <deque>
#include <random>

namespace shardkeep::testing {

bool RandomTransfersArrive(PeerChannel& channel, int seed, Timeout timeout) {
  // There are few sizes, so that messages which overtake each other would often still fit.
  constexpr std::array<size_t, 8> kSizes = {0, 1, 9, 9, 32'768, 32'769, 32'769, 1'100'003};
  std::mt19937 random(seed);
  bool is_right = true;
  for (int round = 0; round < 12; ++round) {
    std::deque<std::vector<std::byte>> memory;
    std::vector<std::vector<std::byte>> expected;
    std::vector<Outgoing> sends;
    std::vector<Incoming> receives;
    for (size_t left = random() % (4 * channel.size()); left > 0; --left) {
      const auto from = static_cast<int>(random() % channel.size());
      const auto to = static_cast<int>(random() % channel.size());
      const size_t size_bytes = kSizes[random() % kSizes.size()];
      const size_t salt = random();
      if ((from == channel.rank()) == (to == channel.rank())) continue;
      std::vector<std::byte> bytes(size_bytes);
      for (size_t i = 0; i < size_bytes; i += 7) bytes[i] = static_cast<std::byte>(salt + i % 251);
      if (from == channel.rank()) {
        sends.push_back({to, memory.emplace_back(std::move(bytes))});
      } else {
        receives.push_back({from, memory.emplace_back(size_bytes, std::byte{0xff})});
        expected.push_back(std::move(bytes));
      }
    }
    channel.Exchange(sends, receives, timeout);
    for (size_t i = 0; i < receives.size(); ++i) {
      is_right &= std::equal(expected[i].begin(), expected[i].end(), receives[i].bytes.begin());
    }
  }
  return is_right;
}

}  // namespace shardkeep::testing
