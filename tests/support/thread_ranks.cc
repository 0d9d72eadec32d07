#include "tests/support/thread_ranks.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/support/thread_channel.h"

namespace shardkeep::testing {
namespace {

// A meeting point at which each rank hands in a message and gets those of all ranks.
class Meeting {
 public:
  explicit Meeting(int count) : arriving_(count) {}

  int count() const { return static_cast<int>(arriving_.size()); }

  std::vector<std::string> Exchange(int rank, std::string message, Timeout timeout) {
    std::unique_lock lock(mutex_);
    if (timed_out_) throw TimeoutError();
    arriving_[rank] = std::move(message);
    const int64_t round = round_;
    if (++arrived_ == count()) {
      complete_ = arriving_;
      arrived_ = 0;
      ++round_;
      changed_.notify_all();
    }
    const auto is_over = [&] { return round_ != round || someone_left_ || timed_out_; };
    if (!changed_.wait_for(lock, timeout, is_over)) {
      timed_out_ = true;
      changed_.notify_all();
    }
    if (round_ != round) return complete_;
    if (timed_out_) throw TimeoutError();
    throw std::logic_error("a rank left the others waiting");
  }

  void Leave() {
    const std::lock_guard lock(mutex_);
    someone_left_ = true;
    changed_.notify_all();
  }

  // Returns a meeting of `count` ranks, the same one for all that give the same `split` and
  // `color`.
  std::shared_ptr<Meeting> Branch(int split, int color, int count) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Meeting>& branch = branches_[{split, color}];
    if (!branch) branch = std::make_shared<Meeting>(count);
    return branch;
  }

  // Returns the same switchboard to all ranks that give the same `channel`.
  std::shared_ptr<Switchboard> Board(int channel) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Switchboard>& board = boards_[channel];
    if (!board) board = MakeSwitchboard(count());
    return board;
  }

 private:
  static Error TimeoutError() { return {ErrorKind::kTimeout, "a rank did not show up in time."}; }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> arriving_;
  std::vector<std::string> complete_;
  int arrived_ = 0;
  int64_t round_ = 0;
  bool someone_left_ = false;
  bool timed_out_ = false;
  std::map<std::pair<int, int>, std::shared_ptr<Meeting>> branches_;
  std::map<int, std::shared_ptr<Switchboard>> boards_;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<Meeting> meeting, int rank, std::stop_token ended)
      : meeting_(std::move(meeting)), rank_(rank), ended_(std::move(ended)) {}
  ~ThreadCommunicator() override { meeting_->Leave(); }

  int rank() const override { return rank_; }
  int size() const override { return meeting_->count(); }

  std::unique_ptr<Communicator> Split(int color, int key, Timeout timeout) override {
    std::string mine;
    AppendScalar(mine, color);
    AppendScalar(mine, key);
    const std::vector<std::string> all = meeting_->Exchange(rank_, mine, timeout);
    int count = 0;
    int place = 0;
    for (int other = 0; other < size(); ++other) {
      if (LoadScalar<int>(all[other].data()) != color) continue;
      ++count;
      const int other_key = LoadScalar<int>(&all[other][sizeof color]);
      if (std::pair(other_key, other) < std::pair(key, rank_)) ++place;
    }
    return std::make_unique<ThreadCommunicator>(meeting_->Branch(splits_++, color, count), place,
                                                ended_);
  }

  std::unique_ptr<PeerChannel> OpenChannel(Timeout timeout) override {
    meeting_->Exchange(rank_, "", timeout);
    return MakeThreadChannel(meeting_->Board(channels_++), rank_, ended_);
  }

  std::shared_ptr<PeerChannel> ConnectPeers(std::span<const int>, Timeout timeout) override {
    return OpenChannel(timeout);
  }

  std::vector<std::string> Gather(std::string message, Timeout timeout) override {
    std::vector<std::string> all = meeting_->Exchange(rank_, std::move(message), timeout);
    if (rank_ != 0) all.clear();
    return all;
  }

  std::string Broadcast(std::string message, int root, Timeout timeout) override {
    return meeting_->Exchange(rank_, std::move(message), timeout)[root];
  }

  void AllReduce(std::span<uint64_t> values, Reduction reduction, Timeout timeout) override {
    std::string mine;
    for (const uint64_t value : values) AppendScalar(mine, value);
    const std::vector<std::string> all = meeting_->Exchange(rank_, mine, timeout);
    for (int other = 0; other < size(); ++other) {
      if (all[other].size() != mine.size()) throw std::logic_error("ranks are out of step");
      for (size_t i = 0; i < values.size() && other != rank_; ++i) {
        const auto theirs = LoadScalar<uint64_t>(&all[other][8 * i]);
        if (reduction == Reduction::kSum) values[i] += theirs;
        if (reduction == Reduction::kMin) values[i] = std::min(values[i], theirs);
        if (reduction == Reduction::kOr) values[i] |= theirs;
        if (reduction == Reduction::kXor) values[i] ^= theirs;
      }
    }
  }

 private:
  std::shared_ptr<Meeting> meeting_;
  int rank_;
  std::stop_token ended_;  // A stop is requested when this rank's body ends.
  int splits_ = 0;
  int channels_ = 0;
};

std::string Outcome(const std::optional<Error>& error) {
  return error ? std::to_string(static_cast<int>(error->kind())) + " " + error->what() : "success";
}

}  // namespace

std::optional<Error> TryRanks(int count, const RankBody& body, const Context& base) {
  const auto meeting = std::make_shared<Meeting>(count);
  std::vector<std::optional<Error>> errors(count);
  std::vector<std::exception_ptr> bugs(count);
  const auto run = [&](int rank) {
    std::stop_source ended;
    ThreadCommunicator communicator(meeting, rank, ended.get_token());
    Context context = base;
    context.communicator = &communicator;
    try {
      body(context, rank);
    } catch (const Error& error) {
      errors[rank] = error;
    } catch (...) {
      bugs[rank] = std::current_exception();
    }
    ended.request_stop();
  };
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int rank = 0; rank < count; ++rank) threads.emplace_back(run, rank);
  threads.clear();

  for (int rank = 0; rank < count; ++rank) {
    if (Outcome(errors[rank]) != Outcome(errors[0])) {
      throw std::logic_error("ranks disagree: " + Outcome(errors[0]) + " / " +
                             Outcome(errors[rank]));
    }
    if (bugs[rank]) std::rethrow_exception(bugs[rank]);
  }
  return errors[0];
}

void RunRanks(int count, const RankBody& body, const Context& base) {
  if (const std::optional<Error> error = TryRanks(count, body, base)) throw Error(*error);
}

Error RanksError(int count, const RankBody& body, const Context& base) {
  if (const std::optional<Error> error = TryRanks(count, body, base)) return *error;
  throw std::logic_error("there was no error");
}

Error ErrorOf(const std::function<void()>& body) {
  return RanksError(1, [&](const Context&, int) { body(); });
}

}  // namespace shardkeep::testing
