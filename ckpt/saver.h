// Repeated and asynchronous saves. An asynchronous save copies the tensors into host memory, the
// snapshot, and writes that copy while training continues.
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

// Refers to an asynchronous save. Copies of a handle refer to the same save, and may outlive its
// Saver. No method is collective, and all are safe from any thread. A default-constructed handle
// counts as finished.
//
// Destroying the last copy calls WaitUntilCopied. So declare the handle after the tensors, and an
// exception cannot free them during a background copy.
class SaveHandle {
 public:
  SaveHandle() = default;

  // Returns once the save no longer reads the tensors. It never throws, even if the save has
  // failed, because the ranks would then throw at different points.
  void WaitUntilCopied() const;

  // Returns once the checkpoint is on disk, or throws the Error that every rank gets. Each call
  // returns the same report.
  SaveReport Wait() const;

  // Waits up to `timeout` for the save to end, and returns whether Wait would now return or throw
  // at once. Ranks may get different answers.
  bool IsDone(Timeout timeout = {}) const;

 private:
  friend class Saver;
  explicit SaveHandle(const std::shared_ptr<SaveOutcome>& outcome);

  std::shared_ptr<SaveOutcome> outcome_;
};

// The name of SaveOptions where they are given to an asynchronous save.
using AsyncSaveOptions = SaveOptions;

// Saves a state repeatedly. It reuses the plan and the shard's HDF5 layout for as long as every
// rank describes the same tensors, and it keeps the snapshot's memory. At most one save is in
// flight, and the next waits for it. If a save fails and no SaveHandle::Wait has thrown its error,
// then the next call throws it and does nothing else, or the destructor throws it.
//
// All methods are collective, and only one thread may use a Saver at a time. What `context` borrows
// must outlive the Saver, and its callbacks are called from a background thread.
class Saver {
 public:
  explicit Saver(const Context& context = {});
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;

  // Waits for the save in flight, and throws its error if no call has done so. While another
  // exception unwinds the stack, the error becomes a warning. Where a destructor must not throw, as
  // in a unique_ptr, call Wait first.
  ~Saver() noexcept(false);

  // Plans for saves of `state`, and allocates the snapshot and touches its pages. The call is
  // optional. With it, the first SaveAsync stalls no longer than later ones, and a wrong
  // description throws at the start of the job.
  void Prepare(const StateDict& state);

  // Takes over the plan and the snapshot that Prepare has made in `other`, which must be a Saver of
  // the same communicator, and gives it this one's in exchange. It waits for both as Wait does.
  void TakePreparation(Saver& other);

  // Saves `state` at `path` and waits for that, with the guarantees of the free function Save.
  SaveReport Save(const StateDict& state, const std::string& path, const SaveOptions& options = {});

  // Copies this rank's share of `state` into the snapshot, and returns. A background thread then
  // writes and commits it at `path`, with the guarantees of Save. That thread uses a duplicate of
  // the communicator, and needs no further call. The StateDict itself may be changed or destroyed
  // at once.
  //
  // A wrong description throws here, except with `options.background_copy`. With that, and after
  // Prepare or an earlier SaveAsync, the call waits for no other rank, and the error comes later.
  SaveHandle SaveAsync(const StateDict& state, const std::string& path,
                       const SaveOptions& options = {});

  // Returns once no save is in flight. If the last save failed, it throws that error on all ranks,
  // unless SaveHandle::Wait has already thrown it on every rank.
  void Wait();

 private:
  class Engine;

  std::unique_ptr<Engine> engine_;
  int exceptions_at_start_;
};

}  // namespace shardkeep
