#include "cuda/train/network.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <future>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/dist/deadline.h"
#include "ckpt/dist/signal_shield.h"
#include "cuda/runtime/check.h"

namespace shardkeep::cuda {
namespace {

constexpr std::chrono::milliseconds kWatchInterval(50);
constexpr std::chrono::minutes kLongestAbort(1);
// This time-out replaces an endless one, or any of more than a year. Unlike a socket, NVLink does
// not report that a peer is gone.
constexpr Timeout kTimeoutInsteadOfNone = std::chrono::minutes(30);

ncclResult_t StateOf(ncclComm_t ranks) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = ncclCommGetAsyncError(ranks, &state);
  return asked == ncclSuccess ? state : asked;
}

// Returns the NCCL id that rank 0 creates and broadcasts. If it cannot create one it sends an empty
// message, so that all ranks fail.
ncclUniqueId ShareId(Communicator& group, Timeout timeout) {
  ncclUniqueId id = {};
  const bool has_id = group.rank() == 0 && ncclGetUniqueId(&id) == ncclSuccess;
  const std::string bytes = group.Broadcast(
      has_id ? std::string(reinterpret_cast<const char*>(&id), sizeof id) : "", 0, timeout);
  if (bytes.size() != sizeof id) {
    Fail(ErrorKind::kDevice,
         "NCCL could not open a socket for the ranks to meet at. NCCL_DEBUG=WARN prints why, and "
         "NCCL_SOCKET_IFNAME chooses the interface.");
  }
  std::memcpy(&id, bytes.data(), sizeof id);
  return id;
}

}  // namespace

Network::Network(const Queue& compute) : compute_(compute) {
  UseDevice(compute.ordinal());
  compute_place_ = NewEvent();
  const SignalShield shield;
  watchdog_ = std::thread([this] { Watch(); });
}

Network::~Network() {
  {
    const std::lock_guard lock(mutex_);
    is_closing_ = true;
  }
  closing_.notify_all();
  watchdog_.join();
}

Network::Link& Network::Join(Communicator& group, Timeout timeout) {
  const SignalShield shield;  // The threads that NCCL starts inherit the blocked signals.
  UseDevice(compute_.ordinal());
  const ncclUniqueId id = ShareId(group, timeout);
  Stream stream = NewStream(Priority::kUrgent);
  std::unique_lock lock(mutex_);
  Link& link = links_.emplace_back();
  link.timeout_ = timeout > std::chrono::years(1) ? kTimeoutInsteadOfNone : timeout;
  link.stream_ = std::move(stream);
  lock.unlock();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  Complete(link, "its start", [&] {
    return ncclCommInitRankConfig(&link.ranks_, group.size(), id, group.rank(), &config);
  });
  return link;
}

void Network::Leave(Link& link) noexcept {
  try {
    if (std::uncaught_exceptions() == 0) {
      UseDevice(compute_.ordinal());
      Check(cudaStreamSynchronize(link.stream_.get()), "finishing the last collectives");
      Complete(link, "its end", [&] { return ncclCommFinalize(link.ranks_); });
      const std::lock_guard lock(mutex_);
      if (link.ranks_ != nullptr) ncclCommDestroy(std::exchange(link.ranks_, nullptr));
      return;
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job is over either way.
  }
  const std::lock_guard lock(mutex_);
  AbortAll("NCCL was stopped after an earlier error.");
}

// CUDA calls that queue work are made without the mutex, since they block while a stuck stream has
// no more room.
Network::Ticket Network::Issue(Link& link, const char* name, const Call& call) {
  cudaStream_t stream = link.stream_.get();
  Check(cudaEventRecord(compute_place_.get(), compute_.stream()), "marking the stream");
  Check(cudaStreamWaitEvent(stream, compute_place_.get(), 0), "ordering streams");
  Event end;
  Complete(link, name, [&] {
    Retire(link);
    if (!spare_events_.empty()) {
      end = std::move(spare_events_.back());
      spare_events_.pop_back();
    }
    return call(link.ranks_, stream);
  });
  if (!end) end = NewEvent();
  Check(cudaEventRecord(end.get(), stream), "marking the stream");
  const std::lock_guard lock(mutex_);
  link.issued_.push_back({name, std::move(end)});
  return link.retired_ + std::ssize(link.issued_);
}

void Network::Await(Link& link, Ticket ticket) {
  std::unique_lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  if (ticket <= link.retired_) return;
  // The watchdog may retire the event once the mutex is released, but only this thread would reuse
  // it.
  cudaEvent_t end = link.issued_[ticket - link.retired_ - 1].end.get();
  lock.unlock();
  Check(cudaStreamWaitEvent(compute_.stream(), end, 0), "ordering streams");
}

void Network::ThrowIfFailed() {
  const std::lock_guard lock(mutex_);
  // The links are inspected here too, since an NCCL kernel that meets an error may end before the
  // watchdog has seen the error.
  for (Link& link : links_) Inspect(link);
  if (failure_) throw Error(*failure_);
}

// Makes `call`, and polls until it is no longer ncclInProgress. Until then its kernel may not be on
// the stream yet.
void Network::Complete(Link& link, const char* name, const std::function<ncclResult_t()>& call) {
  constexpr int kPollsBeforeSleeping = 1000;
  const Deadline deadline(link.timeout_);
  std::unique_lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  ncclResult_t state = call();
  for (int64_t polls = 0; state == ncclInProgress; ++polls) {
    lock.unlock();
    if (polls < kPollsBeforeSleeping) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    lock.lock();
    if (failure_) throw Error(*failure_);
    state = StateOf(link.ranks_);
    if (state == ncclInProgress && deadline.passed()) AbortForTimeout(name, deadline);
  }
  if (state != ncclSuccess) AbortFor(state, link, name);
  if (failure_) throw Error(*failure_);
}

void Network::Watch() {
  cudaSetDevice(compute_.ordinal());
  std::unique_lock lock(mutex_);
  while (!closing_.wait_for(lock, kWatchInterval, [&] { return is_closing_; })) {
    for (Link& link : links_) Inspect(link);
  }
}

void Network::Inspect(Link& link) {
  if (link.ranks_ == nullptr) return;
  if (const ncclResult_t state = StateOf(link.ranks_);
      state != ncclSuccess && state != ncclInProgress) {
    AbortFor(state, link, link.issued_.empty() ? "a call" : link.issued_.front().name);
    return;
  }
  try {
    Retire(link);
  } catch (const Error& error) {
    AbortAll(error.what());
    return;
  }
  if (link.issued_.empty()) return;
  Link::Issued& oldest = link.issued_.front();
  if (!oldest.deadline) oldest.deadline.emplace(link.timeout_);
  if (oldest.deadline->passed()) AbortForTimeout(oldest.name, *oldest.deadline);
}

void Network::Retire(Link& link) {
  while (!link.issued_.empty() && HasHappened(link.issued_.front().end.get())) {
    spare_events_.push_back(std::move(link.issued_.front().end));
    link.issued_.pop_front();
    ++link.retired_;
  }
}

void Network::AbortFor(ncclResult_t result, const Link& link, const char* name) {
  const std::string detail = ncclGetLastError(link.ranks_);
  AbortAll(fmt::format(
      "NCCL failed in {} on GPU {}: {}{}{}. Look for an error of another rank; "
      "NCCL_DEBUG=WARN prints more. Train again to resume from the last save.",
      name, compute_.ordinal(), ncclGetErrorString(result), detail.empty() ? "" : ": ", detail));
}

void Network::AbortForTimeout(const char* name, const Deadline& deadline) {
  AbortAll(
      fmt::format("NCCL has waited {:g} s for other ranks in {} on GPU {}. Look for one that "
                  "has failed or hangs, or raise the time-out.",
                  deadline.seconds(), name, compute_.ordinal()));
}

// The communicators are aborted in parallel, since an abort waits for its communicator's kernels,
// which may be queued behind another's.
void Network::AbortAll(const std::string& message) {
  if (!failure_) failure_.emplace(ErrorKind::kDevice, message);
  std::vector<std::future<ncclResult_t>> aborts;
  for (Link& link : links_) {
    if (link.ranks_ == nullptr) continue;
    aborts.push_back(
        std::async(std::launch::async, ncclCommAbort, std::exchange(link.ranks_, nullptr)));
  }
  const Deadline deadline(kLongestAbort);
  for (const std::future<ncclResult_t>& abort : aborts) {
    if (abort.wait_until(deadline.end()) == std::future_status::ready) continue;
    // The process must end here. The caller's thread is stuck in the driver, so no exception could
    // reach it.
    fmt::print(stderr, "shardkeep: error: {} NCCL cannot be aborted, so the process ends.\n",
               failure_->what());
    std::_Exit(2);
  }
}

}  // namespace shardkeep::cuda
