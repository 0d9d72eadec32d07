#include "train/cpu/host_collectives.h"

#include <cstring>
#include <latch>
#include <random>

#include <fmt/core.h>

#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "train/device/bf16.h"

namespace shardkeep::train {
namespace {

using testing::ErrorOf;
using testing::Says;

constexpr Timeout kForEver = std::chrono::seconds(1'000'000'000);

void OnRanks(int size, const std::function<void(Collectives& ranks, int rank)>& body) {
  testing::RunRanks(size, [&](const Context& context, int rank) {
    body(*ConnectHosts(*context.communicator, kForEver), rank);
  });
}

template <typename T>
Matrix View(std::vector<T>& values) {
  const DType dtype = sizeof(T) == 2 ? DType::kBF16 : sizeof(T) == 4 ? DType::kF32 : DType::kF64;
  return Matrix::Dense(values.data(), dtype, 1, std::ssize(values));
}

template <typename T>
bool HasBits(const Matrix& x, const std::vector<T>& expected, int64_t first = 0) {
  return x.size() == 0 || (x && std::memcmp(x.data, &expected[first], x.size_bytes()) == 0);
}

template <typename T>
struct Terms {
  static constexpr bool kIsBf16 = sizeof(T) == 2;

  // Magnitudes differ widely, so that another order or an early rounding changes many sums. Some
  // sums are of negative zeros alone.
  Terms(int size, int64_t count) : of_rank(size, std::vector<T>(count)), sum(count) {
    std::minstd_rand random(size + count);
    for (int64_t i = 0; i < count; ++i) {
      std::conditional_t<kIsBf16, float, T> total = -0.0F;
      for (std::vector<T>& values : of_rank) {
        const double value = i % 97 == 5 ? -0.0 : (random() - 1e9) / (3 << random() % 12);
        if constexpr (kIsBf16) {
          total += WidenBf16(values[i] = RoundToBf16(static_cast<float>(value)));
          sum[i] = RoundToBf16(total);
        } else {
          sum[i] = total += values[i] = static_cast<T>(value);
        }
      }
    }
  }

  std::vector<std::vector<T>> of_rank;
  std::vector<T> sum;
};

template <typename T>
void CheckAllReduce(int size, int64_t count) {
  SCOPED_TRACE(fmt::format("{} ranks, {} elements of {} bytes", size, count, sizeof(T)));
  Terms<T> terms(size, count);
  OnRanks(size, [&](Collectives& ranks, int rank) {
    ranks.Await(ranks.AllReduce(View(terms.of_rank[rank])));
  });
  for (std::vector<T>& values : terms.of_rank) EXPECT_TRUE(HasBits(View(values), terms.sum));
}

template <typename T>
void CheckScatterAndGather(int size, int64_t count, bool in_place) {
  const std::string trace = fmt::format("{} parts of {} elements, {}", size, count, in_place);
  Terms<T> terms(size, size * count);
  OnRanks(size, [&](Collectives& ranks, int rank) {
    std::vector<T> values = terms.of_rank[rank];
    std::vector<T> apart(count);
    const Matrix whole = View(values);
    const Matrix part = in_place ? whole.Columns(rank * count, count) : View(apart);
    ranks.Await(ranks.ReduceScatter(whole, part));
    EXPECT_TRUE(HasBits(part, terms.sum, rank * count)) << trace;
    EXPECT_TRUE(in_place || HasBits(whole, terms.of_rank[rank])) << trace;
    ranks.Await(ranks.AllGather(part, whole));
    EXPECT_TRUE(HasBits(whole, terms.sum)) << trace;
  });
}

TEST(HostCollectivesTest, AllReduceAddsInTheOrderOfRanksAndRoundsOnce) {
  for (const int size : {1, 2, 3, 8}) {
    for (const int64_t count : {0, 1, 2, 513, 20'011}) {
      CheckAllReduce<uint16_t>(size, count);
      CheckAllReduce<float>(size, count);
      CheckAllReduce<double>(size, count);
    }
  }
}

TEST(HostCollectivesTest, ScatteredSumsAreTheSameAndGatherInOrder) {
  for (const int size : {1, 2, 5}) {
    for (const int64_t count : {0, 1, 1'031}) {
      for (const bool in_place : {false, true}) {
        CheckScatterAndGather<uint16_t>(size, count, in_place);
        CheckScatterAndGather<float>(size, count, in_place);
      }
    }
  }
}

TEST(HostCollectivesTest, ArraysOfSeveralChunksMayEndInOneElement) {
  constexpr int64_t kMebibyte = 1 << 17;
  CheckAllReduce<double>(2, 2 * kMebibyte + 1);
  CheckAllReduce<double>(3, 3 * kMebibyte + 1);
  CheckScatterAndGather<double>(2, 4 * kMebibyte + 1, false);
}

TEST(HostCollectivesTest, CallsRunInOrderWhicheverAreAwaited) {
  OnRanks(3, [](Collectives& ranks, int rank) {
    std::minstd_rand random(rank);
    // Rank 0 counts up, and the count goes around the ring and is then added up.
    std::vector<std::vector<float>> counts(100, {0});
    Collectives::Ticket last = 0;
    for (size_t i = 0; i < counts.size(); ++i) {
      const Matrix x = View(counts[i]);
      if (rank == 0) counts[i][0] = static_cast<float>(i);
      if (rank > 0) ranks.Receive(x, rank - 1);
      const Collectives::Ticket sent = ranks.Send(x, (rank + 1) % 3);
      if (rank == 0) ranks.Receive(x, 2);
      last = ranks.AllReduce(x);
      if (random() % 4 == 0) ranks.Await(random() % 2 == 0 ? sent : last);
    }
    ranks.Await(last);
    for (size_t i = 0; i < counts.size(); ++i) EXPECT_EQ(counts[i][0], 3 * i);
  });
}

TEST(HostCollectivesTest, CallsAdvanceWithoutBeingAwaited) {
  std::latch summed(1);
  OnRanks(2, [&](Collectives& ranks, int rank) {
    std::vector<float> x = {1};
    const Collectives::Ticket first = ranks.AllReduce(View(x));
    const Collectives::Ticket second = ranks.AllReduce(View(x));
    ranks.Await(first);
    if (rank == 0) summed.wait();
    ranks.Await(second);
    if (rank == 1) summed.count_down();
    EXPECT_EQ(x[0], 4);
  });
}

TEST(HostCollectivesTest, DestructionGivesUpCallsAndFailsThePeer) {
  std::vector<float> untouched = {1};
  testing::RunRanks(2, [&](const Context& context, int rank) {
    auto ranks = ConnectHosts(*context.communicator, kForEver);
    std::vector<float> x = {2};
    const Collectives::Ticket done = ranks->AllReduce(View(x));
    if (rank == 0) {
      ranks->Receive(View(untouched), 1);
      ranks->AllReduce(View(untouched));
    }
    ranks->Await(done);
    context.communicator->Broadcast("", 0, kForEver);
    if (rank == 0) ranks.reset();
    context.communicator->Broadcast("", 0, kForEver);
    if (rank == 0) return;
    for (const auto ticket : {ranks->Send(View(x), 0), ranks->AllReduce(View(x))}) {
      EXPECT_TRUE(
          Says(ErrorOf([&] { ranks->Await(ticket); }), ErrorKind::kTimeout, {"rank 0 has exited"}));
    }
    ranks->Await(done);
  });
  EXPECT_EQ(untouched[0], 1);
}

TEST(HostCollectivesTest, RanksThatDisagreeOnASizeGetAnError) {
  const Error error = ErrorOf([] {
    OnRanks(3, [](Collectives& ranks, int rank) {
      std::vector<float> x(rank == 1 ? 3 : 2);
      ranks.Await(ranks.AllReduce(View(x)));
    });
  });
  EXPECT_TRUE(Says(error, ErrorKind::kTimeout, {"bytes where rank"}));
}

TEST(HostCollectivesTest, WrongOperandsAreRefusedAtOnce) {
  OnRanks(2, [](Collectives& ranks, int rank) {
    std::vector<float> values(8, 1);
    const Matrix whole = View(values);
    const auto refused = [](const std::function<void()>& call, std::string_view saying) {
      EXPECT_TRUE(Says(ErrorOf(call), ErrorKind::kInvalidArgument, {saying}));
    };
    refused([&] { ranks.AllReduce({values.data(), DType::kF32, 2, 2, 4}); }, "dense");
    refused([&] { ranks.AllReduce({values.data(), DType::kI32, 1, 8, 8}); }, "cannot sum I32");
    refused([&] { ranks.ReduceScatter(whole, whole.Columns(0, 3)); }, "not 2 parts of 3");
    refused([&] { ranks.AllGather(whole.Columns(2, 4), whole); }, "overlaps");
    refused([&] { ranks.Send(whole, rank); }, "cannot exchange");
    refused([&] { ranks.Receive(whole, 2); }, "with rank 2");
    refused([&] { ranks.Await(1); }, "ticket 1");
    ranks.Await(ranks.AllReduce(whole));
    EXPECT_EQ(values[7], 2);
  });
}

}  // namespace
}  // namespace shardkeep::train
