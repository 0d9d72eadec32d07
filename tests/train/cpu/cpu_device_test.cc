#include "train/cpu/cpu_device.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <new>
#include <thread>

#include <gtest/gtest.h>

#include "ckpt/base/bytes.h"
#include "ckpt/base/error.h"
#include "tests/train/ops/comparison.h"
#include "train/cpu/thread_pool.h"
#include "train/cpu/tiling.h"

namespace shardkeep::train {
namespace {

TEST(CpuDeviceTest, MemoryIsZeroedAndAligned) {
  const auto device = OpenCpuDevice(1);
  for (const int64_t size : {int64_t{0}, int64_t{300}, int64_t{300}, 2 * kMiB, 2 * kMiB + 1}) {
    auto* data = static_cast<char*>(device->Allocate(size));
    ASSERT_NE(data, nullptr);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(data) % 256, 0);
    EXPECT_EQ(std::count(data, data + size, 0), size);
    std::fill_n(data, size, 1);
    device->Free(data, size);
  }
  EXPECT_THROW(device->Allocate(int64_t{1} << 60), std::bad_alloc);
  EXPECT_THROW(OpenCpuDevice(0), Error);
}

TEST(CpuDeviceTest, SeveralMultiplyAtOnce) {
  std::vector<std::string> records(4);
  std::vector<std::thread> ranks;
  ranks.reserve(records.size());
  for (std::string& record : records) {
    ranks.emplace_back([&record] {
      const auto device = OpenCpuDevice(2, {.avx2 = CpuPaths::Fastest().avx2, .onednn = true});
      Bench bench(*device, DType::kF32);
      const Operand a = bench.Random(170, 170);
      const Operand out = bench.Output(170, 170);
      bench.ops().MatMul({a, a}, out);
      bench.Fetch(out);
      record = bench.record();
    });
  }
  for (std::thread& rank : ranks) rank.join();
  EXPECT_EQ(std::ranges::count(records, records[0]), records.size());
}

TEST(TilingTest, GivesAnyNumberOfThreadsNearlyEqualWork) {
  for (const int64_t threads : {1, 2, 3, 7, 16, 61}) {
    for (const int64_t rows : {1, 1024, 50304}) {
      for (const int64_t columns : {3072, 50257}) {
        const Tiling tiles({rows, 6, 1056}, {columns, 16, 3072}, 16384, threads);
        std::vector<int64_t> work(threads);
        int64_t total = 0;
        for (int64_t i = 0; i < tiles.size(); ++i) {
          const int64_t size = tiles.Rows(i).size() * tiles.Columns(i).size();
          ASSERT_GT(size, 0);
          *std::ranges::min_element(work) += size;
          total += size;
        }
        EXPECT_EQ(total, rows * columns);
        // Whole units make the smallest tiles uneven.
        EXPECT_LE(std::ranges::max(work), total / threads * 4 / 3)
            << rows << " x " << columns << " on " << threads;
      }
    }
  }
}

// Each call waits for the others, so each has a thread of its own.
template <typename Body>
void OnAllThreads(ThreadPool& pool, const Body& body) {
  std::atomic<int> arrived = 0;
  const std::thread::id caller = std::this_thread::get_id();
  pool.ForEach(pool.threads(), kGiB, [&](int64_t, Scratch&) {
    for (++arrived; arrived < pool.threads();) std::this_thread::yield();
    body(std::this_thread::get_id() != caller);
  });
}

TEST(TeamTest, OnlyTheCallerTakesSignals) {
  ThreadPool pool(3);
  OnAllThreads(pool, [](bool is_worker) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    EXPECT_EQ(sigismember(&blocked, SIGTERM) == 1, is_worker);
  });
}

TEST(TeamTest, WorkersFailureReachesTheCallerAndTheTeamGoesOn) {
  ThreadPool pool(3);
  const auto fail = [](bool is_worker) {
    if (is_worker) throw std::bad_alloc();
  };
  EXPECT_THROW(OnAllThreads(pool, fail), std::bad_alloc);
  std::vector<int> calls(1001);
  for (int round = 0; round < 200; ++round) {
    pool.ForEach(1001, 1000, [&](int64_t i, Scratch&) { ++calls[i]; });
  }
  EXPECT_EQ(calls, std::vector<int>(1001, 200));
}

}  // namespace
}  // namespace shardkeep::train
