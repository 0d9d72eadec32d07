#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "ckpt/context.h"
#include "ckpt/dist/communicator.h"
#include "ckpt/model/state_dict.h"
#include "ckpt/save.h"

namespace shardkeep {

class SaveOutcome;

// An asynchronous save. Copies refer to the same save, and may outlive its Saver. No method is
// collective, and all are safe from any thread. One made without a save counts as finished.
//
// The last copy to go calls WaitUntilCopied. So a handle that is declared after the tensors keeps
// an exception from freeing them under a background copy.
class SaveHandle {
 public:
  SaveHandle() = default;

  // Returns once the save no longer reads the tensors. It never throws, even if the save has
  // failed: the ranks would hear of that at different points.
  void WaitUntilCopied() const;

  // Returns once the checkpoint is on disk, or throws the Error that every rank gets. Each call
  // returns the same report.
  SaveReport Wait() const;

  // Whether Wait would return or throw at once, after waiting for that up to `timeout`. Ranks may
  // get different answers.
  bool IsDone(Timeout timeout = {}) const;

 private:
  friend class Saver;
  explicit SaveHandle(const std::shared_ptr<SaveOutcome>& outcome);

  std::shared_ptr<SaveOutcome> outcome_;
};

// The name of SaveOptions where they are given to an asynchronous save.
using AsyncSaveOptions = SaveOptions;

// Saves again and again. It keeps the plan and the shard's skeleton for as long as every rank
// describes the same tensors, and the snapshot's memory. One save is in flight, and the next waits
// for it. An error that no SaveHandle::Wait has thrown is thrown by the next call, which then does
// nothing else, or by the destructor.
//
// All methods are collective, and for one thread at a time. What `context` borrows must outlive
// the Saver, and its callbacks are called from the background.
class Saver {
 public:
  explicit Saver(const Context& context = {});
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;

  // Waits for the save in flight. While another exception unwinds the stack, an error becomes a
  // note. Where a destructor must not throw, as in a unique_ptr, call Wait first.
  ~Saver() noexcept(false);

  // Optional. Plans, and faults the snapshot in, so that the first SaveAsync stalls no longer than
  // later ones, and a wrong description shows at the start of a job.
  void Prepare(const StateDict& state);

  // As the function Save.
  SaveReport Save(const StateDict& state, const std::string& path, const SaveOptions& options = {});

  // Copies what this rank stores into the snapshot, and returns. A thread then writes and commits
  // it with the guarantees of Save, over a duplicate of the communicator, and needs no further
  // call. `state` itself may change or go at once.
  //
  // A wrong description throws here, except with a background copy: after Prepare or an earlier
  // SaveAsync, that waits for no other rank.
  SaveHandle SaveAsync(const StateDict& state, const std::string& path,
                       const SaveOptions& options = {});

  // Returns once no save is in flight.
  void Wait();

 private:
  class Engine;

  std::unique_ptr<Engine> engine_;
  int exceptions_at_start_;
};

}  // namespace shardkeep
