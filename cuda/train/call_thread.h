// A thread for NCCL's blocking calls, so that their caller can give up on one that hangs.
#pragma once

#include <nccl.h>

#include <functional>
#include <future>
#include <memory>
#include <thread>

namespace shardkeep::cuda {

// Runs one call at a time, with the GPU `ordinal` as the current device. The thread takes no
// signals, and neither do the threads that NCCL starts from it.
class CallThread {
 public:
  using Call = std::function<ncclResult_t()>;

  explicit CallThread(int ordinal);
  CallThread(const CallThread&) = delete;
  CallThread& operator=(const CallThread&) = delete;
  // The destructor does not wait for a call that has not returned. The thread ends after that call.
  ~CallThread();

  // Starts `call`, which must own all that it uses and must not throw. The thread must not be busy.
  std::future<ncclResult_t> Start(Call call);

  // Returns whether a call has been started and has not returned.
  bool is_busy() const;

 private:
  struct State;

  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace shardkeep::cuda
