// One rank of the jobs that tests/cli/test_launchers.py starts:
//
//   rank_worker MODE [NAME=VALUE]...
//
// It prints "rank R: ok" and exits with 0, or prints its Error and how long the call took, and
// exits with 2. A wrong result is status 3.

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <map>
#include <source_location>
#include <thread>

#include <fmt/core.h>

#include "ckpt/dist/launcher.h"
#include "ckpt/dist/mesh.h"
#include "ckpt/saver.h"
#include "ckpt/shardkeep.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/random_transfers.h"

namespace shardkeep::testing {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kSide = 240;
// The time-out of every call that is not meant to time out, however busy the machine is.
constexpr Timeout kPatience = std::chrono::minutes(2);

void Expect(bool holds, std::source_location at = std::source_location::current()) {
  if (holds) return;
  fmt::print(stderr, "wrong result in line {}\n", at.line());
  std::_Exit(3);
}

// Returns `size_bytes` bytes that depend on `seed` and on their position.
std::string Pattern(int seed, int64_t size_bytes) {
  std::string bytes(size_bytes, 0);
  for (int64_t i = 0; i < size_bytes; ++i) bytes[i] = static_cast<char>(seed + i + (i >> 16));
  return bytes;
}

void CheckCollectives(Communicator& ranks) {
  const int size = ranks.size();
  // Rank 0's message is empty, and rank 1's takes several frames.
  const auto message_of = [](int rank) { return Pattern(rank, rank == 1 ? 600'000 : rank); };
  const std::vector<std::string> all = ranks.Gather(message_of(ranks.rank()), kPatience);
  Expect(std::ssize(all) == (ranks.rank() == 0 ? size : 0));
  for (int rank = 0; rank < std::ssize(all); ++rank) Expect(all[rank] == message_of(rank));
  for (const int root : {0, 1 % size, size - 1}) {
    Expect(ranks.Broadcast(message_of(ranks.rank()), root, kPatience) == message_of(root));
  }
  const auto reduced = [&](Reduction reduction, uint64_t value) {
    std::array<uint64_t, 2> values = {0, value};
    ranks.AllReduce(values, reduction, kPatience);
    return values[1];
  };
  Expect(reduced(Reduction::kSum, -1) == static_cast<uint64_t>(-size));
  Expect(reduced(Reduction::kMin, 100 - ranks.rank()) == 101U - size);
  Expect(reduced(Reduction::kOr, 1 | 1ULL << ranks.rank()) == (1ULL << size) - 1);
  Expect(reduced(Reduction::kXor, 6) == (size % 2 == 1 ? 6 : 0));
  ranks.AllReduce({}, Reduction::kSum, kPatience);
}

class Worker {
 public:
  explicit Worker(std::map<std::string, std::string> options) : options_(std::move(options)) {}

  int Run(const std::string& mode) {
    const std::map<std::string, void (Worker::*)()> modes = {{"collectives", &Worker::Collectives},
                                                             {"large", &Worker::Large},
                                                             {"meet", &Worker::Meet},
                                                             {"mismatch", &Worker::Mismatch},
                                                             {"unwind", &Worker::Unwind},
                                                             {"transfers", &Worker::Transfers},
                                                             {"ring", &Worker::Ring},
                                                             {"cancel", &Worker::Cancel},
                                                             {"save", &Worker::SaveRows},
                                                             {"overlap", &Worker::Overlap},
                                                             {"serve", &Worker::Serve},
                                                             {"load", &Worker::LoadColumns}};
    try {
      rank_ = DiscoverLaunch(ProcessEnvironment()).rank;
      world_ = JoinWorld(Milliseconds("join_ms"));
      Expect(world_ != nullptr && world_->rank() == rank_);
      (this->*modes.at(mode))();
      fmt::print("rank {}: ok\n", rank_);
      return 0;
    } catch (const Error& error) {
      fmt::print("rank {}: {} after {:.3f} s: {}\n", rank_,
                 error.kind() == ErrorKind::kTimeout ? "timeout" : "error",
                 std::chrono::duration<double>(Clock::now() - start_).count(), error.what());
      std::fflush(stdout);
      return 2;
    }
  }

 private:
  int64_t Number(const std::string& name, int64_t fallback) const {
    return options_.contains(name) ? std::stoll(options_.at(name)) : fallback;
  }
  Timeout Milliseconds(const std::string& name) const {
    return Timeout(Number(name, kPatience.count()));
  }

  // Lines the ranks up, and starts the clock.
  void Start() {
    world_->Broadcast("", 0, kPatience);
    start_ = Clock::now();
  }

  void MisbehaveIfChosen() const {
    if (rank_ != Number("culprit", -1)) return;
    const std::string& fault = options_.at("fault");
    if (fault == "throw") throw Error(ErrorKind::kIo, "injected failure.");
    if (fault == "exit") std::_Exit(7);
    if (fault == "stop") std::raise(SIGSTOP);
    std::this_thread::sleep_for(Milliseconds("sleep_ms"));
  }

  void Collectives() {
    CheckCollectives(*world_);
    const int size = world_->size();
    std::unique_ptr<Communicator> reversed = world_->Split(rank_ % 2, -rank_, kPatience);
    Expect(reversed->size() == (size + 1 - rank_ % 2) / 2);
    Expect(reversed->rank() == (size - 1 - rank_) / 2);
    CheckCollectives(*reversed);
    CheckCollectives(*reversed->Split(0, 0, kPatience));
    CheckCollectives(*world_->Split(rank_, 0, kPatience));
    try {
      world_->Split(rank_ == 1 ? -1 : 0, 0, kPatience);
      Expect(false);
    } catch (const Error& error) {
      Expect(error.kind() == ErrorKind::kInvalidArgument);
    }
    {
      DeviceMesh mesh(world_.get(), {.tp = 2});
      const std::string first =
          mesh.Group(Axis::kTp).Broadcast(std::to_string(rank_), 0, kPatience);
      Expect(std::stoi(first) == mesh.members(Axis::kTp)[0]);
    }
    const std::unique_ptr<Communicator> copy = world_->Duplicate(kPatience);
    std::thread beside([&] { CheckCollectives(*copy); });
    CheckCollectives(*world_);
    beside.join();
    world_.reset();
    CheckCollectives(*copy);
  }

  void Large() {
    constexpr int64_t kBytes = 2 * kGiB + 5;
    constexpr int64_t kStride = 4099;
    std::string message(rank_ == 1 ? kBytes : 0, 0);
    for (int64_t i = std::ssize(message) - 1; i >= 0; i -= kStride) {
      message[i] = static_cast<char>(i);
    }
    std::vector<std::string> all(2);
    if (Number("channel", 0) == 0) {
      all = world_->Gather(std::move(message), kPatience);
    } else if (const auto channel = world_->OpenChannel(kPatience); rank_ == 1) {
      channel->Exchange({{{0, std::as_bytes(std::span(message))}}}, {}, kPatience);
    } else {
      all[1].resize(kBytes);
      channel->Exchange({}, {{{1, std::as_writable_bytes(std::span(all[1]))}}}, kPatience);
    }
    if (rank_ != 0) return;
    Expect(std::ssize(all[1]) == kBytes);
    for (int64_t i = kBytes - 1; i >= 0; i -= kStride) Expect(all[1][i] == static_cast<char>(i));
  }

  // Makes one call on a duplicate communicator, for which the culprit is late or missing. Waiting
  // must leave the cores free, and all ranks must have been given the same `job`.
  void Meet() {
    const std::unique_ptr<Communicator> copy = world_->Duplicate(kPatience);
    Start();
    MisbehaveIfChosen();
    const std::clock_t used = std::clock();
    // Rank 1 is the first to run out of time.
    const Timeout timeout =
        rank_ == 1 ? Milliseconds("timeout_ms") : 2 * Milliseconds("timeout_ms");
    const std::string job = std::to_string(Number("job", 0));
    Expect(copy->Broadcast(job, 0, timeout) == job);
    Expect(std::clock() - used < CLOCKS_PER_SEC / 4);
  }

  // The culprit's exception destroys its communicator.
  void Unwind() {
    const std::unique_ptr<Communicator> world = std::move(world_);
    MisbehaveIfChosen();
    world->Broadcast("", 0, kPatience);
  }

  void Mismatch() {
    std::vector<uint64_t> values(rank_ == 2 ? 3 : 1);
    world_->AllReduce(values, Reduction::kSum, kPatience);
  }

  // Uses two channels at once, one of which has outlived its communicator.
  void Transfers() {
    constexpr Timeout kForEver = std::chrono::seconds(1'000'000'000);
    const auto all = world_->OpenChannel(kForEver);
    const auto half = world_->Split(rank_ % 2, -rank_, kPatience)->OpenChannel(kPatience);
    const std::jthread beside([&] { Expect(RandomTransfersArrive(*half, 1, kForEver)); });
    Expect(RandomTransfersArrive(*all, 2, kPatience));
  }

  // Each rank sends to the next. The culprit is late or missing, or sends `extra` bytes too many.
  // With `after_ms` it misbehaves in the middle of an endless stream.
  void Ring() {
    const auto channel = world_->OpenChannel(kPatience);
    const int64_t size_bytes = Number("bytes", 100'000);
    const int64_t extra = rank_ == Number("culprit", -1) ? Number("extra", 0) : 0;
    const int from = (rank_ + world_->size() - 1) % world_->size();
    const std::string sent = Pattern(rank_, size_bytes + extra);
    std::string received(size_bytes, 0);
    const auto exchange = [&] {
      channel->Exchange({{{(rank_ + 1) % world_->size(), std::as_bytes(std::span(sent))}}},
                        {{{from, std::as_writable_bytes(std::span(received))}}},
                        Milliseconds("timeout_ms"));
    };
    Start();
    if (options_.contains("after_ms")) {
      const std::jthread saboteur([&] {
        std::this_thread::sleep_for(Milliseconds("after_ms"));
        MisbehaveIfChosen();
      });
      for (;;) exchange();
    }
    if (extra == 0) MisbehaveIfChosen();
    const std::clock_t used = std::clock();
    exchange();
    Expect(!options_.contains("sleep_ms") || std::clock() - used < CLOCKS_PER_SEC / 4);
    Expect(received == Pattern(from, size_bytes));
  }

  // Rank 0 gives up a send and a receive. Rank 1 comes for them afterwards, and must get neither.
  void Cancel() {
    const auto channel = world_->OpenChannel(kPatience);
    const std::vector<std::byte> sent(100'000, std::byte{1});
    std::vector<std::byte> received(sent.size());
    if (rank_ == 1) Start();
    const std::jthread canceller([&] {
      std::this_thread::sleep_for(Timeout(50));
      if (rank_ == 0) channel->Cancel();
    });
    try {
      channel->Exchange({{{1 - rank_, sent}}}, {{{1 - rank_, received}}}, kPatience);
      Expect(false);
    } catch (const Error& error) {
      Expect(error.kind() == (rank_ == 0 ? ErrorKind::kCancelled : ErrorKind::kTimeout));
    }
    if (rank_ == 0) Start();
    Start();
    Expect(received == std::vector<std::byte>(sent.size()));
  }

  // Returns this rank's part of a matrix that depends on `step` and is cut along `dimension`.
  std::vector<int64_t> Matrix(int dimension, int64_t step) const {
    std::array<Range, 2> box = {Range{0, kSide}, Range{0, kSide}};
    box[dimension] = ChunkRange(kSide, world_->size(), rank_);
    std::vector<int64_t> values;
    for (int64_t row = box[0].begin; row < box[0].end; ++row) {
      for (int64_t column = box[1].begin; column < box[1].end; ++column) {
        values.push_back((step * kSide + row) * kSide + column);
      }
    }
    return values;
  }

  StateDict Describe(int dimension, std::vector<int64_t>& values) const {
    StateDict state;
    state.Add(EvenSplit(Whole("weight", {kSide, kSide}), dimension, world_->size(), rank_),
              DType::kI64, values.data());
    return state;
  }

  Context ContextWith(HookedFileSystem& fs) const {
    return {
        .communicator = world_.get(), .file_system = &fs, .timeout = Milliseconds("timeout_ms")};
  }

  void SaveRows() {
    HookedFileSystem fs;
    fs.hook = [&](std::string_view call, const std::string& path) {
      if (call == "write" && path.ends_with(".h5")) MisbehaveIfChosen();
    };
    std::vector<int64_t> values = Matrix(0, Number("step", 0));
    const StateDict state = Describe(0, values);
    Start();
    if (Number("async", 0) == 0) {
      Save(state, options_.at("path"), ContextWith(fs), {.overwrite = true});
    } else {
      Saver(ContextWith(fs)).SaveAsync(state, options_.at("path"), {.overwrite = true}).Wait();
    }
  }

  // Uses the world communicator from before a save can write until it has committed on all ranks.
  void Overlap() {
    std::atomic<bool> may_write = false;
    std::atomic<bool> committed = false;
    HookedFileSystem fs;
    fs.hook = [&](std::string_view call, const std::string& path) {
      if (call == "write" && path.ends_with(".h5")) may_write.wait(false);
    };
    std::vector<int64_t> values = Matrix(0, Number("step", 0));
    Saver saver(ContextWith(fs));
    saver.SaveAsync(Describe(0, values), options_.at("path"),
                    {.after_commit = [&] { committed = true; }});
    std::ranges::fill(values, -1);
    for (uint64_t done = 0; done == 0;) {
      CheckCollectives(*world_);
      may_write = true;
      may_write.notify_all();
      done = committed ? 1 : 0;
      world_->AllReduce({&done, 1}, Reduction::kMin, kPatience);
      Expect(Clock::now() - start_ < kPatience);
    }
    saver.Wait();
  }

  void LoadColumns() {
    const std::vector<int64_t> expected = Matrix(1, Number("step", 0));
    std::vector<int64_t> values(expected.size());
    StateDict state = Describe(1, values);
    Load(state, options_.at("path"), {.communicator = world_.get()});
    Expect(values == expected);
  }

  // Saves a replicated tensor by rows, and loads it whole. The culprit misbehaves at its third read
  // of a shard, by when the others depend on it for their tensor.
  void Serve() {
    const int64_t rows = 3 * int64_t{world_->size()};
    const std::string saved = Pattern(0, rows * 2 * kMiB);
    const Sharding whole = Whole("weight", {rows, 2 * kMiB});
    StateDict own;
    own.Add(EvenSplit(whole, 0, world_->size(), rank_), DType::kU8, &saved[rank_ * 6 * kMiB]);
    HookedFileSystem fs;
    Save(own, options_.at("path"), {.communicator = world_.get(), .file_system = &fs});
    std::atomic<int> reads = 0;
    fs.hook = [&](std::string_view call, const std::string& path) {
      if (call.starts_with("read") && path.ends_with(".h5") && ++reads == 3) MisbehaveIfChosen();
    };
    std::string loaded(saved.size(), 0);
    StateDict state;
    state.Add(whole, DType::kU8, loaded.data());
    Start();
    Load(state, options_.at("path"), ContextWith(fs));
    Expect(loaded == saved);
  }

  std::map<std::string, std::string> options_;
  std::unique_ptr<Communicator> world_;
  int rank_ = 0;
  Clock::time_point start_ = Clock::now();
};

}  // namespace
}  // namespace shardkeep::testing

int main(int argc, char** argv) {
  std::map<std::string, std::string> options;
  for (int i = 2; i < argc; ++i) {
    const std::string word = argv[i];
    options[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  return shardkeep::testing::Worker(std::move(options)).Run(argc > 1 ? argv[1] : "");
}
