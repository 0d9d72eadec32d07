#include "tests/support/thread_ranks.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace shardkeep::testing {
namespace {

// Where all ranks hand in a message and get everyone's.
class Meeting {
 public:
  explicit Meeting(int count) : arriving_(count) {}

  int count() const { return static_cast<int>(arriving_.size()); }

  std::vector<std::string> Exchange(int rank, std::string message) {
    std::unique_lock lock(mutex_);
    arriving_[rank] = std::move(message);
    const int64_t round = round_;
    if (++arrived_ == count()) {
      complete_ = arriving_;
      arrived_ = 0;
      ++round_;
      changed_.notify_all();
    }
    changed_.wait(lock, [&] { return round_ != round || someone_left_; });
    if (round_ == round) throw std::logic_error("a rank left the others waiting");
    return complete_;
  }

  void Leave() {
    const std::lock_guard lock(mutex_);
    someone_left_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> arriving_;
  std::vector<std::string> complete_;
  int arrived_ = 0;
  int64_t round_ = 0;
  bool someone_left_ = false;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(Meeting& meeting, int rank) : meeting_(meeting), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return meeting_.count(); }

  std::vector<std::string> Gather(std::string message, Timeout) override {
    std::vector<std::string> all = meeting_.Exchange(rank_, std::move(message));
    if (rank_ != 0) all.clear();
    return all;
  }

  std::string Broadcast(std::string message, int root, Timeout) override {
    return meeting_.Exchange(rank_, std::move(message))[root];
  }

  void AllReduce(std::span<uint64_t> values, Reduction reduction, Timeout) override {
    std::string mine;
    for (const uint64_t value : values) AppendScalar(mine, value);
    const std::vector<std::string> all = meeting_.Exchange(rank_, mine);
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
  Meeting& meeting_;
  int rank_;
};

std::string Outcome(const std::optional<Error>& error) {
  return error ? std::to_string(static_cast<int>(error->kind())) + " " + error->what() : "success";
}

}  // namespace

std::optional<Error> TryRanks(int count, const RankBody& body, const Context& base) {
  Meeting meeting(count);
  std::vector<std::optional<Error>> errors(count);
  std::vector<std::exception_ptr> bugs(count);
  const auto run = [&](int rank) {
    ThreadCommunicator communicator(meeting, rank);
    Context context = base;
    context.communicator = &communicator;
    try {
      body(context, rank);
    } catch (const Error& error) {
      errors[rank] = error;
    } catch (...) {
      bugs[rank] = std::current_exception();
    }
    meeting.Leave();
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
