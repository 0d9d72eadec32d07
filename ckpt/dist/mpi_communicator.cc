#include "ckpt/dist/mpi_communicator.h"

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "ckpt/base/bytes.h"
#include "ckpt/base/fail.h"

namespace shardkeep {
namespace {

using Clock = std::chrono::steady_clock;

void Check(int code, const char* what) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text = {};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  Fail(ErrorKind::kIo, "MPI could not {}: {}.", what, text.data());
}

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

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(MPI_Comm ranks, bool owns_mpi) : owns_mpi_(owns_mpi) {
    Check(MPI_Comm_dup(ranks, &ranks_), "duplicate the communicator");
    MPI_Comm_set_errhandler(ranks_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(ranks_, &rank_);
    MPI_Comm_size(ranks_, &size_);
  }

  ~MpiCommunicator() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    // Both calls would wait for the rank that is missing. Leaving without them ends the job.
    if (finalized != 0 || timed_out_) return;
    MPI_Comm_free(&ranks_);
    if (owns_mpi_) MPI_Finalize();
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

 private:
  // A blocking MPI call cannot time out, and spins on a core that a slower rank's I/O could use. So
  // ranks first meet at a barrier that is polled, and make the blocking call once all are there.
  void AwaitAll(Timeout timeout) {
    if (timed_out_) Fail(ErrorKind::kTimeout, "the ranks lost touch earlier. Restart the job.");
    MPI_Request request = MPI_REQUEST_NULL;
    Check(MPI_Ibarrier(ranks_, &request), "start a barrier");
    const Clock::time_point start = Clock::now();
    for (int done = 0;;) {
      Check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "wait for the other ranks");
      if (done != 0) return;
      const Clock::duration waited = Clock::now() - start;
      if (std::chrono::duration_cast<Timeout>(waited) > timeout) break;
      if (waited > std::chrono::microseconds(100)) {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
    }
    timed_out_ = true;
    Fail(ErrorKind::kTimeout,
         "rank {} waited {:g} s for the other ranks. One is stuck or slow: look at its output, or "
         "raise the time-out.",
         rank_, std::chrono::duration<double>(timeout).count());
  }

  MPI_Comm ranks_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  bool owns_mpi_;
  bool timed_out_ = false;
};

}  // namespace

std::unique_ptr<Communicator> MakeMpiCommunicator(MPI_Comm ranks) {
  return std::make_unique<MpiCommunicator>(ranks, false);
}

std::unique_ptr<Communicator> StartMpiWorld() {
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    int granted = 0;
    Check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted), "start");
  }
  return std::make_unique<MpiCommunicator>(MPI_COMM_WORLD, started == 0);
}

}  // namespace shardkeep
