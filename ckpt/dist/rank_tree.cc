#include "ckpt/dist/rank_tree.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/bytes.h"
#include "ckpt/base/fail.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/error_codec.h"

namespace shardkeep {
namespace {

constexpr int64_t kMostChildren = 8;
// The time that a last message gets to leave, such as the reason for a failure, before the process
// may end.
constexpr Timeout kFlushTime(250);

// Returns the parent of `rank`, unless that is rank 0, and then its children. A subtree is a range
// of ranks that starts with its root, which keeps gathered messages in order and most links within
// one host.
std::vector<int> TreePeersOf(int rank, int size) {
  std::vector<int> peers;
  for (Range tree{0, size};;) {
    const int64_t first = tree.begin + 1;
    const int64_t width = CeilDiv(tree.end - first, kMostChildren);
    if (tree.begin == rank) {
      for (int64_t child = first; child < tree.end; child += width) {
        peers.push_back(static_cast<int>(child));
      }
      return peers;
    }
    peers.assign(1, static_cast<int>(tree.begin));
    const int64_t child = first + RoundDown(rank - first, width);
    tree = {child, std::min(child + width, tree.end)};
  }
}

}  // namespace

RankTree::RankTree(const GlooDevice& device, const HostWatch& watch, int rank,
                   std::span<const int> world_ranks,
                   const std::function<RankMessages(const RankMessages&)>& exchange,
                   const Deadline& deadline)
    : world_rank_(world_ranks[rank]),
      has_parent_(rank != 0),
      watch_(watch),
      wake_on_loss_(watch.loss_token(), [this] {
        const std::lock_guard lock(events_.mutex);
        events_.changed.notify_one();
      }) {
  const std::vector<int> peers = TreePeersOf(rank, static_cast<int>(world_ranks.size()));
  std::map<int, std::unique_ptr<GlooLink>> links;
  RankMessages addresses;
  for (const int peer : peers) {
    links[peer] = std::make_unique<GlooLink>(device, rank < peer, deadline.left());
    addresses[peer] = links[peer]->address();
  }
  addresses = exchange(addresses);
  for (const int peer : peers) {
    try {
      links[peer]->Connect(addresses.at(peer), watch.host_timeout());
    } catch (const std::exception& error) {
      Abort(
          watch.AwaitLoss().value_or(DescribeFailedConnect(world_rank_, world_ranks[peer], error)));
    }
    peers_.push_back(
        std::make_unique<TreePeer>(world_ranks[peer], std::move(links[peer]), events_));
  }
}

RankTree::Parts RankTree::Combine(uint64_t tag, Parts parts, const Merge& merge, bool share,
                                  const Deadline& deadline) {
  Lock lock(events_.mutex);
  interrupts_ = {};
  if (failure_) FailBecause(*failure_, "the ranks lost touch earlier: {}", failure_->message());
  AwaitData(lock, children(), deadline);
  for (const auto& child : children()) {
    Parts theirs = TakeData(lock, *child, tag);
    merge(parts, theirs);
  }
  if (has_parent_) {
    parent()[0]->Send(std::make_shared<Message>(Message{.tag = tag, .parts = std::move(parts)}));
    AwaitData(lock, parent(), deadline);
    return SendDown(lock, tag, TakeData(lock, *parent()[0], tag), deadline);
  }
  if (share) return SendDown(lock, tag, std::move(parts), deadline);
  SendDown(lock, tag, {}, deadline);
  return parts;
}

void RankTree::AwaitData(Lock& lock, TreePeers senders, const Deadline& deadline) {
  // A rank that is kept waiting tells its other peers which rank it waits for, so that the one that
  // runs out of time first can name the rank at fault and not merely the next in line.
  const Timeout period = std::clamp(deadline.left() / 16, Timeout(5), Timeout(1000));
  const bool awaits_parent = has_parent_ && senders.data() == peers_.data();
  for (Deadline report(period);;) {
    const auto late = std::ranges::find_if_not(senders, &TreePeer::has_data);
    // The parent's answer counts even if the parent has exited since. A child cannot exit before it
    // has the answer.
    if (awaits_parent && late == senders.end()) return;
    if (const std::optional<std::string> loss = watch_.loss()) GiveUp(lock, *loss);
    for (const auto& peer : peers_) {
      if (const std::optional<Error>& reason = peer->abort_reason()) {
        GiveUp(lock, std::string(reason->message()), reason->remedies());
      }
    }
    for (const auto& peer : peers_) {
      if (peer->is_gone()) FailGone(lock, *peer);
    }
    if (late == senders.end()) return;
    if (deadline.passed()) TimeOut(lock, **late, deadline);
    if (report.passed()) {
      for (const auto& peer : peers_) {
        if (peer != *late) peer->SayWaitingFor((*late)->suspect());
      }
      report = Deadline(period);
    }
    AwaitChange(lock, std::min(report.end(), deadline.end()));
  }
}

void RankTree::AwaitChange(Lock& lock, Deadline::Clock::time_point end) {
  events_.changed.wait_until(lock, std::min(end, interrupts_.next().end()));
  if (!interrupts_.next().passed()) return;
  lock.unlock();
  try {
    interrupts_.CheckIfDue();
  } catch (const Error& error) {
    Abort(fmt::format("rank {} stopped waiting: {}", world_rank_, error.message()));
  }
  lock.lock();
}

RankTree::Parts RankTree::TakeData(Lock& lock, TreePeer& sender, uint64_t tag) {
  Message message = sender.TakeData();
  if (message.tag != tag) {
    GiveUp(lock, fmt::format("ranks {} and {} are in different collective calls. Every rank must "
                             "make the same calls in the same order.",
                             world_rank_, sender.world_rank()));
  }
  return std::move(message.parts);
}

// Waits until the message has left, since the process may end next. A child that has gone is the
// next call's failure: this one has already succeeded on other ranks.
RankTree::Parts RankTree::SendDown(Lock& lock, uint64_t tag, Parts parts,
                                   const Deadline& deadline) {
  const auto message = std::make_shared<Message>(Message{.tag = tag, .parts = std::move(parts)});
  for (const auto& child : children()) child->Send(message);
  const Deadline limit = deadline.left() < kFlushTime ? Deadline(kFlushTime) : deadline;
  for (const auto& child : children()) {
    while (!child->is_flushed() && !child->is_gone() && !watch_.loss()) {
      if (limit.passed()) TimeOut(lock, *child, deadline);
      AwaitChange(lock, limit.end());
    }
  }
  if (std::ranges::all_of(children(), &TreePeer::is_flushed)) return std::move(message->parts);
  return message->parts;  // A writing thread still uses the message, so this must copy it.
}

void RankTree::FailGone(Lock& lock, const TreePeer& gone) {
  lock.unlock();
  const std::optional<std::string> loss = watch_.AwaitLoss();
  lock.lock();
  GiveUp(
      lock,
      loss.value_or(fmt::format(
          "rank {} has exited, or its connection broke. Look at its output, and restart the job.",
          gone.world_rank())));
}

void RankTree::TimeOut(Lock& lock, const TreePeer& awaited, const Deadline& deadline) {
  // What a peer reported before this rank joined the call may name this rank itself.
  const int suspect = awaited.suspect() == world_rank_ ? awaited.world_rank() : awaited.suspect();
  GiveUp(lock,
         fmt::format("rank {} is stuck or slow: rank {} waited {:g} s for it. Look at its output.",
                     suspect, world_rank_, deadline.seconds()),
         WaitLonger());
}

void RankTree::Abandon(const std::string& reason, const std::vector<Remedy>& remedies) {
  Lock lock(events_.mutex);
  NoteFailure(lock, reason, remedies);
}

void RankTree::Abort(const std::string& reason, const std::vector<Remedy>& remedies) {
  Lock lock(events_.mutex);
  GiveUp(lock, reason, remedies);
}

void RankTree::GiveUp(Lock& lock, const std::string& reason, const std::vector<Remedy>& remedies) {
  throw Error(NoteFailure(lock, reason, remedies));
}

// Returns the first failure, which is the one that the peers are told of.
const Error& RankTree::NoteFailure(Lock& lock, const std::string& reason,
                                   const std::vector<Remedy>& remedies) {
  if (!failure_) {
    failure_ = Error(ErrorKind::kTimeout, reason, remedies);
    const auto message = std::make_shared<Message>(
        Message{.kind = Message::Kind::kAbort, .parts = {EncodeError(*failure_)}});
    for (const auto& peer : peers_) peer->Send(message);
    events_.changed.wait_for(lock, kFlushTime, [&] {
      return std::ranges::all_of(
          peers_, [](const auto& peer) { return peer->is_flushed() || peer->is_gone(); });
    });
  }
  return *failure_;
}

}  // namespace shardkeep
