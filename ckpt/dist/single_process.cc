#include <atomic>
#include <utility>

#include "ckpt/base/error.h"
#include "ckpt/dist/communicator.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/peer_channel.h"

namespace shardkeep {
namespace {

class Alone final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }

  std::vector<std::string> Gather(std::string message, Timeout) override {
    return {std::move(message)};
  }
  std::string Broadcast(std::string message, int, Timeout) override { return message; }
  void AllReduce(std::span<uint64_t>, Reduction, Timeout) override {}
};

// Without peers, there is never anything to transfer.
class LoneChannel final : public PeerChannel {
 public:
  LoneChannel() : PeerChannel(0, {0}) {}

  void Cancel() override { cancelled_ = true; }

 private:
  void Transfer(std::span<const Outgoing>, std::span<const Incoming>, const Deadline&) override {
    if (cancelled_) FailCancelled();
  }
  void Abandon() override {}

  std::atomic<bool> cancelled_ = false;
};

}  // namespace

std::unique_ptr<Communicator> Communicator::Split(int, int, Timeout) {
  if (size() == 1) return std::make_unique<Alone>();
  throw Error(ErrorKind::kUnsupported,
              "this Communicator cannot be split, which a device mesh and an asynchronous save "
              "need. Implement Communicator::Split.");
}

std::unique_ptr<PeerChannel> Communicator::OpenChannel(Timeout) {
  if (size() == 1) return std::make_unique<LoneChannel>();
  throw Error(ErrorKind::kUnsupported,
              "this Communicator cannot move data between two ranks, which training needs. "
              "Implement Communicator::OpenChannel.");
}

Communicator& SingleProcess() {
  static Alone alone;
  return alone;
}

}  // namespace shardkeep
