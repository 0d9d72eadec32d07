#include <utility>

#include "ckpt/base/error.h"
#include "ckpt/dist/communicator.h"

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

}  // namespace

std::unique_ptr<Communicator> Communicator::Split(int, int, Timeout) {
  if (size() == 1) return std::make_unique<Alone>();
  throw Error(ErrorKind::kUnsupported,
              "this Communicator cannot be split, which a device mesh and an asynchronous save "
              "need. Implement Communicator::Split.");
}

Communicator& SingleProcess() {
  static Alone alone;
  return alone;
}

}  // namespace shardkeep
