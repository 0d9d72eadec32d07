#include "cuda/train/call_thread.h"

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <mutex>
#include <system_error>
#include <tuple>
#include <utility>

#include "ckpt/dist/signal_shield.h"

namespace shardkeep::cuda {
namespace {

// NCCL's search of the topology can overflow the 2 MiB that a thread gets by default under
// `ulimit -s unlimited`. NCCL gives its own threads this much.
constexpr size_t kCallStackBytes = size_t{8} << 20;

}  // namespace

struct CallThread::State {
  void Serve() {
    cudaSetDevice(ordinal);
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

  int ordinal = 0;
  std::mutex mutex;
  std::condition_variable changed;
  Call call;  // The call that has been started and has not returned, if any.
  std::promise<ncclResult_t> result;
  bool is_closing = false;
};

CallThread::CallThread(int ordinal) : state_(std::make_shared<State>()) {
  using Share = std::shared_ptr<State>;
  state_->ordinal = ordinal;
  const auto serve = [](void* share) -> void* {
    const std::unique_ptr<Share> state(static_cast<Share*>(share));
    (*state)->Serve();
    return nullptr;
  };
  auto share = std::make_unique<Share>(state_);
  const SignalShield shield;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kCallStackBytes);
  const int error = pthread_create(&thread_, &attributes, serve, share.get());
  pthread_attr_destroy(&attributes);
  if (error != 0) throw std::system_error(error, std::generic_category(), "starting NCCL's thread");
  std::ignore = share.release();
}

CallThread::~CallThread() {
  {
    const std::lock_guard lock(state_->mutex);
    state_->is_closing = true;
  }
  state_->changed.notify_one();
  if (is_busy()) {
    pthread_detach(thread_);
  } else {
    pthread_join(thread_, nullptr);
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
