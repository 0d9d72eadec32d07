#include "train/cpu/call_queue.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/dist/signal_shield.h"

namespace shardkeep::train {

CallQueue::CallQueue(std::function<void()> interrupt) : interrupt_(std::move(interrupt)) {
  const SignalShield shield;
  thread_ = std::thread([this] { Loop(); });
  pthread_setname_np(thread_.native_handle(), "collectives");
}

CallQueue::~CallQueue() {
  Lock lock(mutex_);
  is_stopping_ = true;
  if (finished_ < pushed_) interrupt_();
  lock.unlock();
  has_work_.notify_one();
  thread_.join();
}

int64_t CallQueue::Push(std::function<void()> call) {
  Lock lock(mutex_);
  calls_.push_back(std::move(call));
  const int64_t ticket = ++pushed_;
  lock.unlock();
  has_work_.notify_one();
  return ticket;
}

void CallQueue::Await(int64_t ticket) {
  Lock lock(mutex_);
  if (ticket > pushed_) Fail(ErrorKind::kInvalidArgument, "no call has the ticket {}.", ticket);
  while (finished_ < ticket) {
    if (failure_) std::rethrow_exception(failure_);
    if (CanStart()) {
      RunNext(lock);
    } else {
      call_ended_.wait(lock);
    }
  }
  if (CanStart()) has_work_.notify_one();
}

void CallQueue::RunNext(Lock& lock) {
  const std::function<void()> call = std::move(calls_.front());
  calls_.pop_front();
  is_running_ = true;
  lock.unlock();
  std::exception_ptr failure;
  try {
    call();
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  is_running_ = false;
  if (!failure) ++finished_;
  failure_ = std::move(failure);
  call_ended_.notify_all();
}

void CallQueue::Loop() {
  for (Lock lock(mutex_);;) {
    has_work_.wait(lock, [&] { return is_stopping_ || CanStart(); });
    if (is_stopping_) return;
    RunNext(lock);
  }
}

}  // namespace shardkeep::train
