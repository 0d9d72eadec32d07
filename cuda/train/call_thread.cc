#include "cuda/train/call_thread.h"

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <mutex>
#include <utility>

#include "ckpt/dist/signal_shield.h"

namespace shardkeep::cuda {

struct CallThread::State {
  void Serve() {
    for (std::unique_lock lock(mutex);;) {
      changed.wait(lock, [&] { return call || is_closing; });
      if (!call) return;
      lock.unlock();
      const ncclResult_t outcome = call();
      lock.lock();
      call = nullptr;
      result.set_value(outcome);
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  Call call;  // The call that has been started and has not returned, if any.
  std::promise<ncclResult_t> result;
  bool is_closing = false;
};

CallThread::CallThread(int ordinal) : state_(std::make_shared<State>()) {
  const SignalShield shield;
  thread_ = std::thread([state = state_, ordinal] {
    cudaSetDevice(ordinal);
    state->Serve();
  });
}

CallThread::~CallThread() {
  {
    const std::lock_guard lock(state_->mutex);
    state_->is_closing = true;
  }
  state_->changed.notify_one();
  if (is_busy()) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

std::future<ncclResult_t> CallThread::Start(Call call) {
  std::unique_lock lock(state_->mutex);
  state_->call = std::move(call);
  state_->result = {};
  std::future<ncclResult_t> result = state_->result.get_future();
  lock.unlock();
  state_->changed.notify_one();
  return result;
}

bool CallThread::is_busy() const {
  const std::lock_guard lock(state_->mutex);
  return state_->call != nullptr;
}

}  // namespace shardkeep::cuda
