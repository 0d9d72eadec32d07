// Saves a training state as a native checkpoint, and waits until it is on disk. ckpt/saver.h has
// asynchronous saves.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "ckpt/base/bytes.h"
#include "ckpt/context.h"
#include "ckpt/dist/group.h"
#include "ckpt/model/state_dict.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// The default limit on the memory of a process that converts a checkpoint.
inline constexpr int64_t kDefaultMaxMemoryBytes = kGiB;

// Makes a checkpoint's `Contents::metadata`, which is the result of rank 0. A save calls it once on
// every rank, and an asynchronous save does so in the background. It may make collective calls
// through `group`.
using MetadataMaker = std::function<Attributes(const Group& group)>;

// What a save has written and what it has cost. The sizes are the whole job's, and the same on all
// ranks. The times are this rank's.
struct SaveReport {
  // The size of the stored tensors and objects. Replicas and aliases count once.
  int64_t bytes = 0;
  // The size of the files that the save committed, with their headers and the manifest.
  int64_t bytes_written = 0;
  // The time from the call until the checkpoint was on disk and a run's old steps were removed.
  double seconds = 0;
  // The part of `seconds` in which the caller could not continue. For a blocking save that is the
  // whole time. For an asynchronous one it is the call itself, including its wait for the previous
  // save, and later waits for a background copy. A wait for the end of the save does not count.
  double stall_seconds = 0;
};

// The options of every kind of save.
struct SaveOptions {
  // Whether to replace a checkpoint that is at the path. Other files in its directory stay.
  bool overwrite = false;

  // If this is true, SaveAsync returns before it has copied the tensors. They must then stay as
  // they are until SaveHandle::WaitUntilCopied returns, as weights and optimizer state do until the
  // next optimizer step. Keep the handle, since destroying it waits for the copy. A blocking save
  // makes no copy, so it ignores this field, `copy_at_once` and `find_changed`.
  bool background_copy = false;

  // With `background_copy`, a predicate that selects the tensors that change sooner, such as
  // running statistics. SaveAsync copies them before it returns, as it always does with objects.
  std::function<bool(const std::string& name)> copy_at_once;

  // The step's number. It is recorded in the checkpoint, so that a resume notices a step's
  // directory that was renamed.
  std::optional<int64_t> step;

  // A callback that runs on every rank once the checkpoint is on disk, before the save counts as
  // finished. SaveAsync calls it in the background. Give it on all ranks or on none. It must not
  // use the Saver. If it throws on any rank, Save or SaveHandle::Wait throws on all.
  std::function<void()> after_commit;

  MetadataMaker metadata;

  // Extra entries for the manifest, such as the list of steps that a RunManager abandons with this
  // save. Only those of rank 0 are stored.
  Attributes extensions;

  // With `background_copy`, the save fails if a spot check shows that a tensor on the host was
  // changed too early. A caller that knows of such a change can fail the save too, by returning the
  // tensor's name from this function. It is called on every rank, in the background, just before
  // WaitUntilCopied returns.
  std::function<std::optional<std::string>()> find_changed;

  // A figure such as the validation loss, by which a run finds its best steps. All ranks must give
  // the same value, or the save fails. NaN is stored, but is never the best.
  std::optional<double> metric;

  // A callback that runs on every rank with the report that Save or SaveHandle::Wait is about to
  // return. SaveAsync calls it in the background. It must neither throw nor use the Saver.
  std::function<void(const SaveReport&)> on_saved;

  // Seconds that the caller has already spent on this save, for example on describing the state.
  // The report counts them as stall.
  double earlier_seconds = 0;
};

// Writes the `state` of all ranks as one checkpoint, in the directory `path`. All ranks must call
// this together. They must all see that storage under the same path. Their pieces must cover every
// tensor exactly once, apart from replicas. Those are equal boxes on different ranks, which are
// compared and stored once.
//
// On return the checkpoint is on disk. If a rank fails or is killed, or the power fails, the path
// holds the whole old checkpoint or the whole new one. A failure throws the same Error on all
// ranks. Tensors are not copied, and must not change during the call. Each thread needs a buffer of
// 4 MiB.
SaveReport Save(const StateDict& state, const std::string& path, const Context& context = {},
                const SaveOptions& options = {});

}  // namespace shardkeep
