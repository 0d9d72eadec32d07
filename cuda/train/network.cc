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
#include "cuda/train/nccl_settings.h"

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

// Ends the process. The training thread is or will be stuck in the driver, so no exception could
// reach the program.
[[noreturn]] void EndProcess(const Error& failure) {
  fmt::print(stderr, "shardkeep: error: {} NCCL cannot be aborted, so the process ends.\n",
             failure.what());
  std::_Exit(2);
}

}  // namespace

// Owns a communicator, and aborts it unless it has been destroyed. A link shares its handle with
// the call that is running, so the abort comes after that call has returned.
struct Network::Handle {
  explicit Handle(int its_ordinal) : ordinal(its_ordinal) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (ranks == nullptr) return;
    cudaSetDevice(ordinal);  // A new thread's device is GPU 0, where NCCL would create a context.
    ncclCommAbort(ranks);
  }

  int ordinal;
  ncclComm_t ranks = nullptr;
};

Network::Network(const Queue& compute, std::function<void(const Note&)> on_note)
    : compute_(compute), on_note_(std::move(on_note)), calls_(compute.ordinal()) {
  SetNcclDefaults();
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
  link.handle_ = std::make_shared<Handle>(compute_.ordinal());
  link.timeout_ = timeout > std::chrono::years(1) ? kTimeoutInsteadOfNone : timeout;
  link.stream_ = std::move(stream);
  lock.unlock();
  Complete(link, "its start", [id, size = group.size(), rank = group.rank()](ncclComm_t& ranks) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    return ncclCommInitRankConfig(&ranks, size, id, rank, &config);
  });
  if (&link == &links_.front()) {
    const NcclSettings settings = ReadNcclSettings();
    orders_launches_ = settings.orders_launches;
    for (const Note& note : settings.notes) {
      if (on_note_ && group.rank() == 0) on_note_(note);
    }
  }
  lock.lock();
  if (failure_) throw Error(*failure_);
  if (!orders_launches_) link.stream_ = links_.front().stream_;
  link.is_open_ = true;
  return link;
}

void Network::Leave(Link& link) noexcept {
  try {
    if (std::uncaught_exceptions() == 0) {
      UseDevice(compute_.ordinal());
      Check(cudaStreamSynchronize(link.stream_.get()), "finishing the last collectives");
      {
        const std::lock_guard lock(mutex_);
        link.is_open_ = false;
      }
      Complete(link, "its end", [](ncclComm_t& ranks) {
        const ncclResult_t result = ncclCommFinalize(ranks);
        return result == ncclSuccess ? ncclCommDestroy(std::exchange(ranks, nullptr)) : result;
      });
      return;
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job is over either way.
  }
  const std::lock_guard lock(mutex_);
  AbortAll("NCCL was stopped after an earlier error.");
}

// CUDA calls that queue work are made without the mutex, since they block while a stuck stream has
// no more room.
Network::Ticket Network::Issue(Link& link, const char* name, Call call) {
  cudaStream_t stream = link.stream_.get();
  Check(cudaEventRecord(compute_place_.get(), compute_.stream()), "marking the stream");
  Check(cudaStreamWaitEvent(stream, compute_place_.get(), 0), "ordering streams");
  Complete(link, name, [call = std::move(call), owned = link.stream_](ncclComm_t& ranks) {
    return call(ranks, owned.get());
  });
  std::unique_lock lock(mutex_);
  Retire(link);
  Event end;
  if (!spare_events_.empty()) {
    end = std::move(spare_events_.back());
    spare_events_.pop_back();
  }
  lock.unlock();
  if (!end) end = NewEvent();
  Check(cudaEventRecord(end.get(), stream), "marking the stream");
  lock.lock();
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

// Makes `call` on the link's communicator, and waits until it returns, the link's time-out passes
// or the watchdog finds a failure.
void Network::Complete(Link& link, const char* name,
                       std::function<ncclResult_t(ncclComm_t&)> call) {
  const Deadline deadline(link.timeout_);
  std::unique_lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  called_ = &link;
  // The call lets go of the handle before it counts as returned.
  std::future<ncclResult_t> result =
      calls_.Start([call = std::move(call), handle = link.handle_]() mutable {
        return call(std::exchange(handle, nullptr)->ranks);
      });
  for (bool has_returned = false; !has_returned;) {
    lock.unlock();
    has_returned = result.wait_for(kWatchInterval) == std::future_status::ready;
    lock.lock();
    if (!has_returned && deadline.passed()) AbortForTimeout(name, deadline);
    if (failure_) throw Error(*failure_);
  }
  called_ = nullptr;
  const ncclResult_t state = result.get();
  if (state == ncclInProgress) {
    AbortAll(
        "NCCL_COMM_BLOCKING=0 has made NCCL's calls non-blocking, but training needs blocking "
        "ones. Set NCCL_COMM_BLOCKING=1.");
  } else if (state != ncclSuccess) {
    AbortFor(state, name);
  }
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
  if (!link.is_open_) return;
  if (const ncclResult_t state = StateOf(link.handle_->ranks); state != ncclSuccess) {
    AbortFor(state, link.issued_.empty() ? "a call" : link.issued_.front().name);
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

void Network::AbortFor(ncclResult_t result, const char* name) {
  const std::string detail = ncclGetLastError(nullptr);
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
  if (failure_) return;
  failure_.emplace(ErrorKind::kDevice, message);
  const SignalShield shield;
  std::vector<std::future<void>> aborts;
  for (Link& link : links_) {
    link.is_open_ = false;
    aborts.push_back(std::async(std::launch::async,
                                [handle = std::move(link.handle_)]() mutable { handle.reset(); }));
  }
  const Deadline deadline(kLongestAbort);
  for (const std::future<void>& abort : aborts) {
    if (abort.wait_until(deadline.end()) != std::future_status::ready) EndProcess(*failure_);
  }

  // A communicator that is inside a call has not been aborted, and freeing any memory would wait
  // for its kernels.
  if (called_ == nullptr || called_->issued_.empty()) return;
  const Deadline patience = deadline.Within(called_->timeout_);
  while (cudaEventQuery(called_->issued_.back().end.get()) == cudaErrorNotReady) {
    if (patience.passed()) EndProcess(*failure_);
    std::this_thread::sleep_for(kWatchInterval);
  }
}

}  // namespace shardkeep::cuda
