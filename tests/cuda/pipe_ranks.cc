#include "tests/cuda/pipe_ranks.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "ckpt/dist/deadline.h"
#include "ckpt/dist/peer_channel.h"

namespace shardkeep::testing {
namespace {

// A channel over two pipes, one from each rank.
class PipeChannel final : public PeerChannel {
 public:
  PipeChannel(const std::string& prefix, int own_rank) : PeerChannel(own_rank, {0, 1}) {
    for (const int writer : {0, 1}) {
      const std::string path = fmt::format("{}-from-{}", prefix, writer);
      mkfifo(path.c_str(), 0600);  // This fails for the rank that comes second.
      const int pipe = open(path.c_str(), (writer == own_rank ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
      if (pipe < 0 || fcntl(pipe, F_SETFL, O_NONBLOCK) != 0) {
        throw std::system_error(errno, std::generic_category(), path);
      }
      pipes_.at(writer) = pipe;
    }
  }
  ~PipeChannel() override { Close(); }

  void Cancel() override { is_cancelled_ = true; }

 private:
  // Rank 0's bytes go first, so that the ranks do not both wait for room in a pipe.
  void Transfer(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                const Deadline& deadline) override {
    for (const int writer : {0, 1}) {
      if (writer == rank()) {
        for (const Outgoing& send : sends) Move(writer, send.bytes, write, deadline);
      } else {
        for (const Incoming& receive : receives) Move(writer, receive.bytes, read, deadline);
      }
    }
  }

  void Move(int writer, auto bytes, auto read_or_write, const Deadline& deadline) {
    while (!bytes.empty()) {
      if (is_cancelled_) FailCancelled();
      if (deadline.passed()) FailLate(1 - rank(), deadline);
      pollfd pipe = {.fd = pipes_.at(writer), .events = POLLIN | POLLOUT};
      if (poll(&pipe, 1, 50) <= 0) continue;
      const ssize_t count = read_or_write(pipe.fd, bytes.data(), bytes.size());
      if (count < 0 && errno == EAGAIN) continue;
      if (count <= 0) FailGone(1 - rank());
      bytes = bytes.subspan(count);
    }
  }

  void Abandon() override { Close(); }

  void Close() {
    for (int& pipe : pipes_) {
      if (pipe >= 0) close(std::exchange(pipe, -1));
    }
  }

  std::array<int, 2> pipes_ = {-1, -1};  // The pipes, indexed by the rank that writes.
  std::atomic<bool> is_cancelled_ = false;
};

class PipeCommunicator final : public Communicator {
 public:
  PipeCommunicator(std::string prefix, int own_rank)
      : prefix_(std::move(prefix)), channel_(prefix_, own_rank) {}

  int rank() const override { return channel_.rank(); }
  int size() const override { return 2; }

  std::vector<std::string> Gather(std::string message, Timeout timeout) override {
    std::string theirs = Swap(message, timeout);
    if (rank() != 0) return {};
    return {std::move(message), std::move(theirs)};
  }

  std::string Broadcast(std::string message, int root, Timeout timeout) override {
    const std::string theirs = Swap(message, timeout);
    return rank() == root ? message : theirs;
  }

  void AllReduce(std::span<uint64_t> values, Reduction reduction, Timeout timeout) override {
    std::vector<uint64_t> theirs(values.size());
    SwapBytes(std::as_bytes(values), std::as_writable_bytes(std::span(theirs)), timeout);
    for (size_t i = 0; i < values.size(); ++i) {
      if (reduction == Reduction::kSum) values[i] += theirs[i];
      if (reduction == Reduction::kMin) values[i] = std::min(values[i], theirs[i]);
      if (reduction == Reduction::kOr) values[i] |= theirs[i];
      if (reduction == Reduction::kXor) values[i] ^= theirs[i];
    }
  }

  std::unique_ptr<Communicator> Split(int color, int key, Timeout timeout) override {
    const std::array<int, 2> mine = {color, key};
    std::array<int, 2> theirs = {};
    SwapBytes(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(theirs)), timeout);
    if (theirs[0] != color) return SingleProcess().Duplicate(timeout);
    const bool is_second = std::pair(theirs[1], 1 - rank()) < std::pair(key, rank());
    return std::make_unique<PipeCommunicator>(NewPrefix(), is_second ? 1 : 0);
  }

  std::unique_ptr<PeerChannel> OpenChannel(Timeout) override {
    return std::make_unique<PipeChannel>(NewPrefix(), rank());
  }

 private:
  std::string NewPrefix() { return fmt::format("{}.{}", prefix_, ++branches_); }

  void SwapBytes(std::span<const std::byte> mine, std::span<std::byte> theirs, Timeout timeout) {
    channel_.Exchange(std::array{Outgoing{1 - rank(), mine}},
                      std::array{Incoming{1 - rank(), theirs}}, timeout);
  }

  // Sends `mine` to the other rank, and returns what that rank sends.
  std::string Swap(const std::string& mine, Timeout timeout) {
    uint64_t total = mine.size();
    AllReduce({&total, 1}, Reduction::kSum, timeout);
    std::string theirs(total - mine.size(), '\0');
    SwapBytes(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(theirs)), timeout);
    return theirs;
  }

  std::string prefix_;
  PipeChannel channel_;
  int branches_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> ConnectThroughPipes(const std::string& prefix, int rank) {
  std::signal(SIGPIPE, SIG_IGN);  // A write to a rank that has gone then fails with an error.
  return std::make_unique<PipeCommunicator>(prefix, rank);
}

}  // namespace shardkeep::testing
