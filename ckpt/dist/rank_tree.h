// The tree of connections over which the Gloo communicator runs its collectives.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "ckpt/dist/deadline.h"
#include "ckpt/dist/host_watch.h"
#include "ckpt/dist/interruption.h"
#include "ckpt/dist/rendezvous.h"
#include "ckpt/dist/tree_peer.h"

namespace shardkeep {

// A rank's links to its parent and at most eight children, in a tree whose root is rank 0. N ranks
// need N - 1 connections, where Gloo's own collectives connect every two. Only one thread may use
// it at a time.
//
// A failure is thrown as Error (kTimeout), is passed on to the parent and the children, and is
// final. An InterruptCheck that throws during a wait is such a failure.
class RankTree {
 public:
  using Parts = std::vector<std::string>;
  using Merge = std::function<void(Parts& into, Parts& from)>;

  // Connects the tree. Error messages name each rank by its entry in `world_ranks`. `exchange` is
  // called once, to deliver the ranks' addresses to each other. `watch` must outlive the tree. All
  // ranks must call this together.
  RankTree(const GlooDevice& device, const HostWatch& watch, int rank,
           std::span<const int> world_ranks,
           const std::function<RankMessages(const RankMessages&)>& exchange,
           const Deadline& deadline);

  // Merges the `parts` of all ranks, in the order of the ranks. Rank 0 gets the result, and the
  // others get it if `share` is set, or else nothing. No rank returns before all have made the
  // call, and all must give the same `tag`. All ranks must call this together.
  Parts Combine(uint64_t tag, Parts parts, const Merge& merge, bool share,
                const Deadline& deadline);

  // Both tell the other ranks that this one has failed for `reason`. Abort then throws Error
  // (kTimeout).
  void Abandon(const std::string& reason, const std::vector<Remedy>& remedies);
  [[noreturn]] void Abort(const std::string& reason, const std::vector<Remedy>& remedies = {});

 private:
  using Lock = std::unique_lock<std::mutex>;
  using TreePeers = std::span<const std::unique_ptr<TreePeer>>;

  TreePeers parent() const { return TreePeers(peers_).first(has_parent_ ? 1 : 0); }
  TreePeers children() const { return TreePeers(peers_).subspan(has_parent_ ? 1 : 0); }

  void AwaitData(Lock& lock, TreePeers senders, const Deadline& deadline);
  void AwaitChange(Lock& lock, Deadline::Clock::time_point end);
  Parts TakeData(Lock& lock, TreePeer& sender, uint64_t tag);
  Parts SendDown(Lock& lock, uint64_t tag, Parts parts, const Deadline& deadline);
  [[noreturn]] void FailGone(Lock& lock, const TreePeer& gone);
  [[noreturn]] void TimeOut(Lock& lock, const TreePeer& awaited, const Deadline& deadline);
  const Error& NoteFailure(Lock& lock, const std::string& reason,
                           const std::vector<Remedy>& remedies);
  [[noreturn]] void GiveUp(Lock& lock, const std::string& reason,
                           const std::vector<Remedy>& remedies = {});

  int world_rank_;
  bool has_parent_;
  const HostWatch& watch_;
  PeerEvents events_;
  std::stop_callback<std::function<void()>> wake_on_loss_;
  std::vector<std::unique_ptr<TreePeer>> peers_;  // The parent, and then the children in order.
  InterruptTimer interrupts_;                     // The timer of the call that is under way.
  std::optional<Error> failure_;
};

}  // namespace shardkeep
