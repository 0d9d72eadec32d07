// A transfer begins with a frame that holds its size. Each message costs Gloo three writes, so a
// small transfer is sent within that frame. A larger one goes straight between the caller's memory
// and the socket.
#include "ckpt/dist/gloo_channel.h"

#include <gloo/transport/context.h>
#include <gloo/transport/device.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <limits>
#include <stop_token>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/signal_shield.h"

namespace shardkeep {
namespace {

using gloo::transport::UnboundBuffer;

constexpr uint64_t kSilentSlot = 0;
constexpr uint64_t kFrameSlot = 1;

struct Frame {
  uint64_t size_bytes = 0;
  std::array<std::byte, 32 << 10> bytes = {};
};

bool FitsFrame(std::span<const std::byte> bytes) { return bytes.size() <= sizeof Frame::bytes; }

// Gloo ends the process if more arrives than was asked for, and says nothing if less does. So each
// size has a slot of its own, and a send of the wrong size finds no receive.
uint64_t DataSlot(size_t size_bytes) { return kFrameSlot + size_bytes; }

size_t AddressOf(const void* memory) { return reinterpret_cast<uintptr_t>(memory); }

// Gloo also writes from the calling thread. This blocks the SIGPIPE of such a write, and consumes
// it so that it is not delivered later.
struct PipeShield {
  ~PipeShield() {
    sigset_t pipe;
    sigemptyset(&pipe);
    sigaddset(&pipe, SIGPIPE);
    const timespec at_once = {};
    sigtimedwait(&pipe, nullptr, &at_once);
  }

  SignalShield shield;
};

// The connection to one peer, in a context of its own so that it fails alone.
class PeerConnection {
 public:
  PeerConnection(const GlooDevice& device, bool is_first, Timeout connect_timeout)
      : peer_(is_first ? 1 : 0),
        context_(CreateGlooPair(device, peer_, connect_timeout)),
        // Gloo reports a broken connection only to a buffer with a transfer that has yet to begin.
        // One that spans all memory can serve every transfer, and keep such a receive posted.
        memory_(context_->createUnboundBuffer(nullptr, std::numeric_limits<size_t>::max())) {}
  PeerConnection(const PeerConnection&) = delete;
  PeerConnection& operator=(const PeerConnection&) = delete;
  ~PeerConnection() { Close(); }

  std::string address() const {
    const std::vector<char> bytes = context_->getPair(peer_)->address().bytes();
    return {bytes.begin(), bytes.end()};
  }

  void Connect(std::string_view address, std::chrono::seconds host_timeout) {
    ConnectGlooPair(*context_->getPair(peer_), address, host_timeout);
  }

  void Send(uint64_t slot, const void* bytes, size_t size_bytes) {
    WatchForClose();
    memory_->send(peer_, slot, AddressOf(bytes), size_bytes);
  }

  void Receive(uint64_t slot, void* bytes, size_t size_bytes) {
    WatchForClose();
    memory_->recv(peer_, slot, AddressOf(bytes), size_bytes);
  }

  // Waits for one more send or receive to end. Returns false if it was interrupted.
  bool Await(bool send, const Deadline& deadline) {
    const auto wait = [&](Timeout time) {
      return send ? memory_->waitSend(time) : memory_->waitRecv(time);
    };
    try {
      return wait(deadline.left());
    } catch (const std::exception&) {
      // Gloo can report the closed connection before a transfer that is complete. If there is no
      // such transfer, this throws again.
      return wait(Timeout(1));
    }
  }

  // Makes Await return. Any thread may call it.
  void Interrupt() {
    memory_->abortWaitRecv();
    memory_->abortWaitSend();
  }

  // Closes the connection, after which Gloo touches no memory. What was sent still arrives.
  void Close() { context_->getPair(peer_).reset(); }

 private:
  void WatchForClose() {
    if (!std::exchange(watches_for_close_, true)) memory_->recv(peer_, kSilentSlot, 0, 0);
  }

  int peer_;
  std::shared_ptr<gloo::transport::Context> context_;
  std::unique_ptr<UnboundBuffer> memory_;
  bool watches_for_close_ = false;
};

class GlooChannel final : public PeerChannel {
 public:
  GlooChannel(std::shared_ptr<const HostWatch> watch, int rank, std::vector<int> world_ranks,
              std::vector<std::unique_ptr<PeerConnection>> connections)
      : PeerChannel(rank, std::move(world_ranks)),
        watch_(std::move(watch)),
        connections_(std::move(connections)),
        interrupt_on_loss_(watch_->loss_token(), [this] { Interrupt(); }) {}

  void Cancel() override {
    cancelled_ = true;
    Interrupt();
  }

 private:
  void Interrupt() {
    for (const auto& connection : connections_) {
      if (connection) connection->Interrupt();
    }
  }

  static void FailIfLost(const std::optional<std::string>& loss) {
    if (loss) throw Error(ErrorKind::kTimeout, *loss);
  }

  void Transfer(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                const Deadline& deadline) override {
    if (cancelled_) FailCancelled();
    FailIfLost(watch_->loss());
    frames_.resize(std::max(frames_.size(), receives.size() + sends.size()));
    Post(sends, receives, deadline);
    for (size_t i = 0; i < receives.size(); ++i) {
      // A peer sends a frame before its bytes, and Post asks for them in that order.
      const auto& [from, bytes] = receives[i];
      Await(from, false, deadline);
      const Frame& frame = frames_[i];
      if (frame.size_bytes != bytes.size()) FailSizes(from, frame.size_bytes, rank(), bytes.size());
      if (FitsFrame(bytes)) {
        std::copy_n(frame.bytes.begin(), bytes.size(), bytes.begin());
      } else {
        Await(from, false, deadline);
      }
    }
    for (const auto& [to, bytes] : sends) {
      Await(to, true, deadline);
      if (!FitsFrame(bytes)) Await(to, true, deadline);
    }
  }

  void Post(std::span<const Outgoing> sends, std::span<const Incoming> receives,
            const Deadline& deadline) {
    const PipeShield shield;
    Frame* frame = frames_.data();
    for (const Incoming& receive : receives) {
      const std::span<std::byte> bytes = receive.bytes;
      OnConnection(receive.from, deadline, [&](PeerConnection& connection) {
        connection.Receive(kFrameSlot, frame++, sizeof(Frame));
        if (!FitsFrame(bytes))
          connection.Receive(DataSlot(bytes.size()), bytes.data(), bytes.size());
      });
    }
    for (const Outgoing& send : sends) {
      const std::span<const std::byte> bytes = send.bytes;
      const size_t inside = FitsFrame(bytes) ? bytes.size() : 0;
      frame->size_bytes = bytes.size();
      std::copy_n(bytes.begin(), inside, frame->bytes.begin());
      OnConnection(send.to, deadline, [&](PeerConnection& connection) {
        connection.Send(kFrameSlot, frame++, offsetof(Frame, bytes) + inside);
        if (!FitsFrame(bytes)) connection.Send(DataSlot(bytes.size()), bytes.data(), bytes.size());
      });
    }
  }

  void Await(int peer, bool send, const Deadline& deadline) {
    bool ended = false;
    OnConnection(peer, deadline,
                 [&](PeerConnection& connection) { ended = connection.Await(send, deadline); });
    if (ended) return;
    FailIfLost(watch_->loss());
    FailCancelled();
  }

  template <typename Call>
  void OnConnection(int peer, const Deadline& deadline, Call call) {
    if (!connections_[peer])
      Fail(ErrorKind::kInvalidArgument, "rank {} has no connection to rank {}.", rank(), peer);
    try {
      call(*connections_[peer]);
    } catch (const std::exception&) {
      if (deadline.passed()) FailLate(peer, deadline);
      FailIfLost(watch_->AwaitLoss());
      FailGone(peer);
    }
  }

  void Abandon() override {
    for (const auto& connection : connections_) {
      if (connection) connection->Close();
    }
  }

  std::shared_ptr<const HostWatch> watch_;
  std::atomic<bool> cancelled_ = false;
  std::vector<Frame> frames_;  // The frames of the receives, and then those of the sends.
  // The entries of this rank itself, and of ranks that are not its peers, are null.
  std::vector<std::unique_ptr<PeerConnection>> connections_;
  std::stop_callback<std::function<void()>> interrupt_on_loss_;
};

}  // namespace

std::unique_ptr<PeerChannel> ConnectGlooChannel(
    const GlooDevice& device, std::shared_ptr<const HostWatch> watch, int rank,
    std::vector<int> world_ranks, std::span<const int> peers,
    const std::function<RankMessages(const RankMessages&)>& exchange, const Deadline& deadline) {
  std::vector<std::unique_ptr<PeerConnection>> connections(world_ranks.size());
  RankMessages addresses;
  for (const int peer : peers) {
    connections[peer] = std::make_unique<PeerConnection>(device, rank < peer, deadline.left());
    addresses[peer] = connections[peer]->address();
  }
  // Connecting waits for the other end. All ranks connect in the order of the ranks, so there is no
  // cycle.
  for (const auto& [peer, address] : exchange(addresses)) {
    try {
      connections[peer]->Connect(address, watch->host_timeout());
    } catch (const std::exception& error) {
      throw Error(ErrorKind::kTimeout, watch->AwaitLoss().value_or(DescribeFailedConnect(
                                           world_ranks[rank], world_ranks[peer], error)));
    }
  }
  return std::make_unique<GlooChannel>(std::move(watch), rank, std::move(world_ranks),
                                       std::move(connections));
}

}  // namespace shardkeep
