#include "python/bindings/session.h"

#include <cstring>
#include <mutex>
#include <utility>

#include "python/bindings/calls.h"

namespace shardkeep::python {
namespace {

// Runs the engine's collective calls on a Python Channel. It ignores the timeouts that it is given,
// since the channel has its own.
class ChannelCommunicator final : public Communicator {
 public:
  explicit ChannelCommunicator(nb::object channel)
      : rank_(nb::cast<int>(channel.attr("rank"))),
        size_(nb::cast<int>(channel.attr("size"))),
        channel_(channel.release()) {}

  ~ChannelCommunicator() override {
    if (const nb::gil_scoped_acquire gil; gil.is_valid()) channel_.dec_ref();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::vector<std::string> Gather(std::string message, Timeout) override {
    std::vector<std::string> messages;
    Talk([&] {
      const nb::object gathered = channel_.attr("gather")(ToBytes(message));
      for (const nb::handle each : gathered) messages.push_back(FromBytes(nb::bytes(each)));
    });
    return messages;
  }

  std::string Broadcast(std::string message, int root, Timeout) override {
    Talk([&] {
      message = FromBytes(nb::bytes(channel_.attr("broadcast")(ToBytes(message), root)));
    });
    return message;
  }

  void AllReduce(std::span<uint64_t> values, Reduction reduction, Timeout) override {
    if (values.empty()) return;
    Talk([&] {
      const nb::bytes result(channel_.attr("all_reduce")(
          nb::bytes(values.data(), values.size_bytes()), static_cast<int>(reduction)));
      std::memcpy(values.data(), result.data(), values.size_bytes());
    });
  }

  std::unique_ptr<Communicator> Duplicate(Timeout) override {
    std::unique_ptr<Communicator> copy;
    Talk([&] { copy = std::make_unique<ChannelCommunicator>(channel_.attr("duplicate")()); });
    return copy;
  }

 private:
  // Runs `call` with the GIL. Any exception leaves the channel unusable, which is what kTimeout
  // says.
  static void Talk(const std::function<void()>& call) { CallPython(ErrorKind::kTimeout, call); }

  int rank_;
  int size_;
  nb::handle channel_;  // This object owns one reference to it.
};

}  // namespace

// The last report of progress, which any of the engine's threads may make.
struct Session::Progress {
  std::mutex mutex;
  std::pair<int64_t, int64_t> last;

  void Report(int64_t done_bytes, int64_t total_bytes) {
    if (total_bytes > 0) {
      const std::lock_guard lock(mutex);
      last = {done_bytes, total_bytes};
    }
    CheckSignals(done_bytes, total_bytes);
  }
};

std::pair<int64_t, int64_t> Session::TakeProgress() const {
  const std::lock_guard lock(progress_->mutex);
  return std::exchange(progress_->last, {});
}

Session::Session(const nb::object& channel, double timeout_seconds, int threads)
    : progress_(std::make_shared<Progress>()),
      communicator_(channel.is_none() ? nullptr : std::make_shared<ChannelCommunicator>(channel)),
      context_{.communicator = communicator_.get(),
               .threads = threads,
               .timeout = Timeout(static_cast<int64_t>(timeout_seconds * 1000)),
               .progress = std::bind_front(&Progress::Report, progress_),
               .on_note = LogNote} {}

}  // namespace shardkeep::python
