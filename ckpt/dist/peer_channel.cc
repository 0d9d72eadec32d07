#include "ckpt/dist/peer_channel.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/dist/deadline.h"

namespace shardkeep {

PeerChannel::PeerChannel(int rank, std::vector<int> job_ranks)
    : rank_(rank), job_ranks_(std::move(job_ranks)) {}

void PeerChannel::Exchange(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                           Timeout timeout) {
  for (const Outgoing& send : sends) CheckPeer(send.to);
  for (const Incoming& receive : receives) CheckPeer(receive.from);
  if (failure_)
    Fail(ErrorKind::kTimeout, failure_->remedies(), "the ranks lost touch earlier: {}",
         failure_->message());
  try {
    Transfer(sends, receives, Deadline(timeout));
  } catch (const std::exception& error) {
    Abandon();
    const auto* ours = dynamic_cast<const Error*>(&error);
    failure_ = ours != nullptr ? *ours : Error(ErrorKind::kIo, error.what());
    throw;
  }
}

void PeerChannel::CheckPeer(int peer) const {
  if (peer >= 0 && peer < size() && peer != rank_) return;
  Fail(ErrorKind::kInvalidArgument, "rank {} of {} cannot exchange data with rank {}.", rank_,
       size(), peer);
}

void PeerChannel::FailLate(int peer, const Deadline& deadline) const {
  Fail(ErrorKind::kTimeout, WaitLonger(),
       "rank {} waited {:g} s to exchange data with rank {}, which is stuck, slow or waiting for "
       "another. Look at its output.",
       job_ranks_[rank_], deadline.seconds(), job_ranks_[peer]);
}

void PeerChannel::FailGone(int peer) const {
  Fail(ErrorKind::kTimeout,
       "rank {} has exited or given up, or its connection broke. Look at its output, and restart "
       "the job.",
       job_ranks_[peer]);
}

// Like every failure that only some ranks see, this is a kTimeout.
void PeerChannel::FailSizes(int from, size_t sent_bytes, int to, size_t expected_bytes) const {
  Fail(ErrorKind::kTimeout,
       "rank {} sends {} bytes where rank {} expects {}. Both must make the same transfers in the "
       "same order.",
       job_ranks_[from], sent_bytes, job_ranks_[to], expected_bytes);
}

void PeerChannel::FailCancelled() { Fail(ErrorKind::kCancelled, "the transfer was cancelled."); }

}  // namespace shardkeep
