#include "ckpt/dist/mpi_communicator.h"

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <optional>
#include <thread>
#include <utility>

#include "ckpt/base/bytes.h"
#include "ckpt/base/fail.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/mpi_channel.h"
#include "ckpt/dist/mpi_state.h"

namespace shardkeep {
namespace {

using Clock = std::chrono::steady_clock;
using mpi::Check;

// MPI counts in int, so long arrays travel in parts.
template <typename T, typename Call>
void InParts(std::span<T> data, const char* what, Call call) {
  constexpr size_t kPart = kGiB / sizeof(T);
  for (size_t at = 0; at < data.size(); at += kPart) {
    Check(call(data.data() + at, static_cast<int>(std::min(kPart, data.size() - at))), what);
  }
}

MPI_Op OperationFor(Reduction reduction) {
  switch (reduction) {
    case Reduction::kSum:
      return MPI_SUM;
    case Reduction::kMin:
      return MPI_MIN;
    case Reduction::kOr:
      return MPI_BOR;
    case Reduction::kXor:
      break;
  }
  return MPI_BXOR;
}

bool MayCleanUp() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized == 0 && !mpi::lost_touch;
}

// Ends MPI when the last communicator that shares it has gone.
struct MpiOwner {
  ~MpiOwner() {
    if (std::uncaught_exceptions() <= exceptions_at_start) {
      Finalize(EXIT_SUCCESS, nullptr);
    } else {
      // The other ranks may know nothing of the exception. Waiting for them here would keep its
      // message from the user.
      on_exit(Finalize, nullptr);
    }
  }

  static void Finalize(int status, void*) {
    if (status == EXIT_SUCCESS && MayCleanUp()) MPI_Finalize();
  }

  int exceptions_at_start = std::uncaught_exceptions();
};

MPI_Comm CopyOf(MPI_Comm ranks) {
  MPI_Comm copy = MPI_COMM_NULL;
  Check(MPI_Comm_dup(ranks, &copy), "duplicate the communicator");
  return copy;
}

class MpiCommunicator final : public Communicator {
 public:
  // Takes over `ranks`. `owner` is null if the program started MPI.
  MpiCommunicator(MPI_Comm ranks, std::shared_ptr<MpiOwner> owner)
      : ranks_(ranks), owner_(std::move(owner)) {
    MPI_Comm_set_errhandler(ranks_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(ranks_, &rank_);
    MPI_Comm_size(ranks_, &size_);
  }

  ~MpiCommunicator() override {
    if (MayCleanUp()) MPI_Comm_free(&ranks_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::vector<std::string> Gather(std::string message, Timeout timeout) override {
    AwaitAll(timeout);
    uint64_t length = message.size();
    std::vector<uint64_t> lengths(rank_ == 0 ? size_ : 0);
    Check(MPI_Gather(&length, 1, MPI_UINT64_T, lengths.data(), 1, MPI_UINT64_T, 0, ranks_),
          "gather");
    if (rank_ != 0) {
      InParts(std::span(message), "send",
              [&](char* data, int count) { return MPI_Send(data, count, MPI_BYTE, 0, 0, ranks_); });
      return {};
    }
    std::vector<std::string> messages(size_);
    messages[0] = std::move(message);
    for (int sender = 1; sender < size_; ++sender) {
      messages[sender].resize(lengths[sender]);
      InParts(std::span(messages[sender]), "receive", [&](char* data, int count) {
        return MPI_Recv(data, count, MPI_BYTE, sender, 0, ranks_, MPI_STATUS_IGNORE);
      });
    }
    return messages;
  }

  std::string Broadcast(std::string message, int root, Timeout timeout) override {
    AwaitAll(timeout);
    uint64_t length = message.size();
    Check(MPI_Bcast(&length, 1, MPI_UINT64_T, root, ranks_), "broadcast");
    message.resize(length);
    InParts(std::span(message), "broadcast",
            [&](char* data, int count) { return MPI_Bcast(data, count, MPI_BYTE, root, ranks_); });
    return message;
  }

  void AllReduce(std::span<uint64_t> values, Reduction reduction, Timeout timeout) override {
    AwaitAll(timeout);
    InParts(values, "reduce", [&](uint64_t* data, int count) {
      return MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_UINT64_T, OperationFor(reduction),
                           ranks_);
    });
  }

  std::unique_ptr<Communicator> Split(int color, int key, Timeout timeout) override {
    if (const std::optional<int> rank = FirstRankWith(color < 0, timeout)) {
      Fail(ErrorKind::kInvalidArgument, "rank {} gave Split a negative color.", *rank);
    }
    MPI_Comm part = MPI_COMM_NULL;
    Check(MPI_Comm_split(ranks_, color, key, &part), "split the communicator");
    return std::make_unique<MpiCommunicator>(part, owner_);
  }

  std::unique_ptr<Communicator> Duplicate(Timeout timeout) override {
    if (size_ == 1) return SingleProcess().Duplicate(timeout);
    RequireThreads("an asynchronous save", "a blocking save", timeout);
    return std::make_unique<MpiCommunicator>(CopyOf(ranks_), owner_);
  }

  std::unique_ptr<PeerChannel> OpenChannel(Timeout timeout) override {
    if (size_ == 1) return Communicator::OpenChannel(timeout);
    RequireThreads("training", "one rank", timeout);
    return MakeMpiChannel(CopyOf(ranks_), owner_);
  }

  // A channel takes up one of MPI's communicators until MPI ends, so all loads use the same one.
  std::shared_ptr<PeerChannel> ConnectPeers(std::span<const int>, Timeout timeout) override {
    if (FirstRankWith(!peers_ || peers_->has_failed(), timeout))
      peers_ = MakeMpiChannel(CopyOf(ranks_), owner_);
    return peers_;
  }

 private:
  // Throws on all ranks unless MPI may be called from several threads on each. All ranks must call
  // this together.
  void RequireThreads(const char* user, const char* alternative, Timeout timeout) {
    int level = MPI_THREAD_SINGLE;
    MPI_Query_thread(&level);
    if (const std::optional<int> rank = FirstRankWith(level < MPI_THREAD_MULTIPLE, timeout)) {
      Fail(ErrorKind::kUnsupported,
           "MPI on rank {} may not be called from two threads, as {} does. Start it with "
           "MPI_Init_thread and MPI_THREAD_MULTIPLE, or use {}.",
           *rank, user, alternative);
    }
  }

  // Returns the lowest rank on which `condition` is true. It is collective, so all ranks are there
  // for a blocking call that follows.
  std::optional<int> FirstRankWith(bool condition, Timeout timeout) {
    uint64_t first = condition ? rank_ : size_;
    AllReduce({&first, 1}, Reduction::kMin, timeout);
    if (std::cmp_equal(first, size_)) return std::nullopt;
    return static_cast<int>(first);
  }

  // A blocking MPI call cannot time out, and spins on a core that a slower rank's I/O could use. So
  // ranks first meet at a barrier that is polled, and make the blocking call once all are there.
  void AwaitAll(Timeout timeout) {
    if (timed_out_ || mpi::stranded) mpi::FailLostTouch();
    MPI_Request request = MPI_REQUEST_NULL;
    Check(MPI_Ibarrier(ranks_, &request), "start a barrier");
    const Clock::time_point start = Clock::now();
    for (int done = 0;;) {
      if (mpi::stranded) mpi::FailLostTouch();
      Check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "wait for the other ranks");
      if (done != 0) return;
      const Clock::duration waited = Clock::now() - start;
      if (std::chrono::duration_cast<Timeout>(waited) > timeout) break;
      if (waited > std::chrono::microseconds(100)) {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
    }
    timed_out_ = true;
    mpi::lost_touch = true;
    Fail(ErrorKind::kTimeout, WaitLonger(),
         "rank {} waited {:g} s for the other ranks. One is stuck or slow: look at its output.",
         rank_, std::chrono::duration<double>(timeout).count());
  }

  MPI_Comm ranks_;
  std::shared_ptr<MpiOwner> owner_;
  std::shared_ptr<PeerChannel> peers_;
  int rank_ = 0;
  int size_ = 1;
  bool timed_out_ = false;
};

}  // namespace

std::unique_ptr<Communicator> MakeMpiCommunicator(MPI_Comm ranks) {
  return std::make_unique<MpiCommunicator>(CopyOf(ranks), nullptr);
}

std::unique_ptr<Communicator> StartMpiWorld() {
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    int granted = 0;
    Check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted), "start");
  }
  return std::make_unique<MpiCommunicator>(CopyOf(MPI_COMM_WORLD),
                                           started == 0 ? std::make_shared<MpiOwner>() : nullptr);
}

}  // namespace shardkeep
