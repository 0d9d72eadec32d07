#include "tests/support/thread_channel.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <numeric>

#include "ckpt/base/error.h"
#include "ckpt/dist/deadline.h"

namespace shardkeep::testing {

struct Switchboard {
  // The sends and receives that wait for their counterparts.
  struct Line {
    std::deque<std::span<const std::byte>> sends;
    std::deque<std::span<std::byte>> receives;
  };

  explicit Switchboard(int count)
      : lines(count, std::vector<Line>(count)), changed(count), is_gone(count) {}

  std::mutex mutex;
  std::vector<std::vector<Line>> lines;  // The lines, indexed by sender and then by receiver.
  std::vector<std::condition_variable> changed;
  std::vector<bool> is_gone;
  std::optional<Error> failure;
};

namespace {

std::vector<int> FirstNumbers(size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

class ThreadChannel final : public PeerChannel {
 public:
  ThreadChannel(std::shared_ptr<Switchboard> board, int rank, const std::stop_token& ended)
      : PeerChannel(rank, FirstNumbers(board->lines.size())),
        board_(std::move(board)),
        on_end_(ended, [this] { Abandon(); }) {}
  ~ThreadChannel() override { Abandon(); }

  void Cancel() override {
    const std::lock_guard lock(board_->mutex);
    cancelled_ = true;
    board_->changed[rank()].notify_one();
  }

 private:
  void Transfer(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                const Deadline& deadline) override {
    std::unique_lock lock(board_->mutex);
    if (cancelled_ || board_->is_gone[rank()]) FailCancelled();
    try {
      for (const auto& [to, bytes] : sends) board_->lines[rank()][to].sends.push_back(bytes);
      for (const auto& [from, bytes] : receives) {
        board_->lines[from][rank()].receives.push_back(bytes);
      }
      for (const Outgoing& send : sends) Match(rank(), send.to);
      for (const Incoming& receive : receives) Match(receive.from, rank());
      while (IsWaiting(deadline)) board_->changed[rank()].wait_until(lock, deadline.end());
    } catch (const Error& error) {
      Leave();
      if (error.kind() == ErrorKind::kCancelled) throw;
      if (!board_->failure) board_->failure = error;
      throw Error(board_->failure->kind(), board_->failure->what());
    }
  }

  void Match(int from, int to) {
    auto& [sends, receives] = board_->lines[from][to];
    for (; !sends.empty() && !receives.empty(); sends.pop_front(), receives.pop_front()) {
      if (sends[0].size() != receives[0].size()) {
        FailSizes(from, sends[0].size(), to, receives[0].size());
      }
      std::ranges::copy(sends[0], receives[0].begin());
      board_->changed[from == rank() ? to : from].notify_one();
    }
  }

  bool IsWaiting(const Deadline& deadline) const {
    if (cancelled_ || board_->is_gone[rank()]) FailCancelled();
    std::optional<int> late;
    for (int peer = 0; peer < size(); ++peer) {
      if (board_->lines[rank()][peer].sends.empty() &&
          board_->lines[peer][rank()].receives.empty()) {
        continue;
      }
      if (board_->is_gone[peer]) FailGone(peer);
      late = late.value_or(peer);
    }
    if (late && deadline.passed()) FailLate(*late, deadline);
    return late.has_value();
  }

  void Abandon() override {
    const std::lock_guard lock(board_->mutex);
    Leave();
  }

  void Leave() {
    board_->is_gone[rank()] = true;
    for (int peer = 0; peer < size(); ++peer) {
      board_->lines[rank()][peer].sends.clear();
      board_->lines[peer][rank()].receives.clear();
      board_->changed[peer].notify_one();
    }
  }

  std::shared_ptr<Switchboard> board_;
  bool cancelled_ = false;
  std::stop_callback<std::function<void()>> on_end_;
};

}  // namespace

std::shared_ptr<Switchboard> MakeSwitchboard(int count) {
  return std::make_shared<Switchboard>(count);
}

std::unique_ptr<PeerChannel> MakeThreadChannel(std::shared_ptr<Switchboard> board, int rank,
                                               const std::stop_token& ended) {
  return std::make_unique<ThreadChannel>(std::move(board), rank, ended);
}

}  // namespace shardkeep::testing
