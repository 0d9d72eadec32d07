#include "train/cpu/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep::train {
namespace {

// A thread takes a share of at least this many elements, unless fewer are left. That much work
// costs about as much as waking the thread.
constexpr int64_t kLeastShare = 32768;
// A share has about this many elements at most, but always whole calls. Longer shares read more
// memory sequentially, but leave the other threads idle at the end.
constexpr int64_t kMostShare = 16 * kLeastShare;
constexpr int64_t kSharesPerThread = 16;
// A thread polls for this long before it sleeps, which bridges the gap between two operations of a
// step.
constexpr std::chrono::microseconds kPollTime{50};

template <typename Condition>
void PollBriefly(const Condition& condition) {
  const auto end = std::chrono::steady_clock::now() + kPollTime;
  while (!condition() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

}  // namespace

class ThreadPool::Workers {
 public:
  struct Loop {
    int64_t count;
    int64_t share;
    const void* context;
    Call call;
    std::atomic<int64_t> next = 0;
    std::exception_ptr error;
  };

  ~Workers() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      ++generation_;
    }
    posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  void Start(int threads) {
    // Signals are blocked while the threads start, since a new thread inherits the mask.
    struct BlockedSignals {
      BlockedSignals() {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, &before);
      }
      ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
      sigset_t before;
    } const blocked;
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Serve(); });
  }

  // Runs `loop` on the calling thread and on the workers. It waits only for the workers that have
  // joined in, so one that wakes late costs nothing.
  void Share(Loop& loop, Scratch& scratch) {
    std::unique_lock lock(mutex_);
    loop_ = &loop;
    ++generation_;
    lock.unlock();
    posted_.notify_all();
    Work(loop, scratch);
    const auto idle = [&] { return working_ == 0; };
    PollBriefly(idle);
    lock.lock();
    loop_ = nullptr;
    finished_.wait(lock, idle);
  }

 private:
  void Work(Loop& loop, Scratch& scratch) {
    try {
      for (int64_t first = 0; (first = loop.next.fetch_add(loop.share)) < loop.count;) {
        for (int64_t i = first; i < std::min(first + loop.share, loop.count); ++i) {
          scratch.Reset();
          loop.call(loop.context, i, scratch);
        }
      }
    } catch (...) {
      const std::lock_guard lock(mutex_);
      loop.error = std::current_exception();
      loop.next = loop.count;
    }
  }

  void Serve() {
    pthread_setname_np(pthread_self(), "shardkeep-cpu");
    Scratch scratch;
    int64_t seen = 0;
    const auto news = [&] { return generation_ != seen; };
    for (;;) {
      PollBriefly(news);
      std::unique_lock lock(mutex_);
      posted_.wait(lock, news);
      if (stopping_) return;
      seen = generation_;
      Loop* loop = loop_;
      if (loop == nullptr) continue;
      ++working_;
      lock.unlock();
      Work(*loop, scratch);
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  // The mutex guards every change to the members below, except `threads_`. The atomics are also
  // polled without it.
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  Loop* loop_ = nullptr;
  std::atomic<int64_t> generation_ = 0;
  std::atomic<int> working_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

ThreadPool::ThreadPool(int threads) : threads_(threads) {}

ThreadPool::~ThreadPool() = default;

void ThreadPool::Run(int64_t count, int64_t cost, const void* context, Call call) {
  cost = std::max<int64_t>(cost, 1);
  const int64_t share = std::clamp(count / (threads_ * kSharesPerThread),
                                   CeilDiv(kLeastShare, cost), CeilDiv(kMostShare, cost));
  if (threads_ == 1 || count < 2 * share) {
    for (int64_t i = 0; i < count; ++i) {
      scratch_.Reset();
      call(context, i, scratch_);
    }
    return;
  }
  if (!workers_) {
    workers_ = std::make_unique<Workers>();
    workers_->Start(threads_ - 1);
  }
  Workers::Loop loop{count, share, context, call};
  workers_->Share(loop, scratch_);
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace shardkeep::train
