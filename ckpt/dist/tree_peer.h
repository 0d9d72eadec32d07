// One connection of a RankTree, to the parent or to a child, and the messages that it carries.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/dist/gloo_link.h"

namespace shardkeep {

struct Message {
  enum class Kind : uint8_t {
    kData,     // The message is a step of the collective call that `tag` identifies.
    kWaiting,  // The sender is in the call, and is held up by the rank in `tag`.
    kAbort,    // The sender has given up, and `parts` holds its encoded Error.
  };

  Kind kind = Kind::kData;
  uint64_t tag = 0;
  std::vector<std::string> parts;
};

// The mutex and condition variable that the TreePeers of one rank share, so that the rank can wait
// for any of them.
struct PeerEvents {
  std::mutex mutex;
  std::condition_variable changed;
};

// Sends messages to one other rank, and receives its messages. Two threads do that, because a wait
// in Gloo watches only one connection and destroys it on a time-out. Hold the mutex of `events` for
// every method, but not for the destructor. Every change notifies `events.changed`.
class TreePeer {
 public:
  TreePeer(int world_rank, std::unique_ptr<GlooLink> link, PeerEvents& events);
  TreePeer(const TreePeer&) = delete;
  TreePeer& operator=(const TreePeer&) = delete;
  ~TreePeer();  // The destructor drops the messages that have not been sent.

  int world_rank() const { return world_rank_; }
  bool is_gone() const { return is_gone_; }
  const std::optional<Error>& abort_reason() const { return abort_reason_; }

  // Returns the rank to blame if no data comes. That is the rank that the peer says it waits for,
  // or else the peer itself.
  int suspect() const { return suspect_; }

  bool has_data() const { return !inbox_.empty(); }
  Message TakeData();

  void Send(std::shared_ptr<const Message> message);
  bool is_flushed() const { return outbox_.empty(); }

  // Tells the peer that this rank waits for `rank`, unless the last message already said so.
  void SayWaitingFor(int rank);

 private:
  void ReadAll();
  void WriteAll();
  void Stop();

  int world_rank_;
  std::unique_ptr<GlooLink> link_;
  PeerEvents& events_;
  std::condition_variable has_work_;
  std::deque<Message> inbox_;
  // The messages to send. The first may be on its way.
  std::deque<std::shared_ptr<const Message>> outbox_;
  std::optional<Error> abort_reason_;
  int suspect_;
  std::optional<int> said_waiting_for_;
  bool is_gone_ = false;
  bool stopping_ = false;
  std::thread reader_;
  std::thread writer_;
};

}  // namespace shardkeep
