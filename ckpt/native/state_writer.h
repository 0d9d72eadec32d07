// Writes a StateDict as a native checkpoint. An asynchronous save does that in two parts, Take and
// Write, between which training may continue.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/copy_table.h"
#include "ckpt/model/state_dict.h"
#include "ckpt/native/capture.h"
#include "ckpt/native/state_plan.h"
#include "ckpt/save.h"

namespace shardkeep {

// Calls `options.after_commit`, if it is set, for the checkpoint that has been committed at `path`.
// All ranks must call this together, and all throw if it throws on any.
void RunAfterCommit(const SaveOptions& options, const std::string& path, const Group& group);

// Keeps its plans from one save to the next. All public methods are collective.
class StateWriter {
 public:
  // All that a save has captured from one rank's state.
  struct Captured {
    Capture capture;
    std::map<std::string, StateDict::Object> objects;
    CopyTable copies;          // The tensors whose replicas were found to differ.
    bool is_compared = false;  // Whether all replicas have been compared already.
  };

  // Plans for `state`, unless the last plan still fits. It throws as StatePlan::Update does.
  StatePlan& Plan(const StateDict& state, const Group& group,
                  const std::exception_ptr& failure = nullptr);

  // Copies this rank's share of `pieces` into `snapshot`. Take is the first part of an asynchronous
  // save, after Plan. `pieces` are those of `state`, or copies of them. If the state has a device,
  // OrderAfterCaller must have been called on it.
  //
  // It calls `on_copied` once it no longer reads the pieces' memory, with false if the copy has
  // failed. It may instead throw before that, on all ranks. What `on_copied` throws is thrown on
  // all ranks.
  Captured Take(const StateDict& state, std::span<const TypedPiece> pieces, Snapshot& snapshot,
                const Context& context, const std::function<void(bool is_whole)>& on_copied);

  // Writes and commits `captured`, with the guarantees of Save. Write is the second part of an
  // asynchronous save. The report has sizes, but no times, and the callbacks `after_commit` and
  // `on_saved` are left to the caller.
  SaveReport Write(Captured captured, const std::string& path, const Context& context,
                   const SaveOptions& options);

  // Does a whole blocking save, including its callbacks, and returns the complete report.
  SaveReport Save(const StateDict& state, const std::string& path, const Context& context,
                  const SaveOptions& options);

 private:
  // Captures this rank's share of `state`, without talking to other ranks. `snapshot` may be null.
  Captured CaptureOwn(const StateDict& state, std::span<const TypedPiece> pieces,
                      Snapshot* snapshot, const Context& context) const;

  // Captures and writes `state` without a snapshot. The report has sizes, but no times.
  SaveReport WriteBlocking(const StateDict& state, const std::string& path, const Context& context,
                           const SaveOptions& options);

  Captured CaptureAndCompare(const StateDict& state, std::span<const TypedPiece> pieces,
                             Snapshot* snapshot, const Context& context);
  // Writes and commits `captured`. Returns nothing, with nothing committed, if the write shows that
  // replicas with Replicas::kKeepAll differ. The caller must then capture their copies and try
  // again.
  std::optional<SaveReport> TryWrite(Captured captured, const std::string& path,
                                     const Context& context, const SaveOptions& options);
  void WarnOfNewCopies(const CopyTable& copies, const std::string& path, const Context& context);

  std::unique_ptr<StatePlan> plan_;
  std::unique_ptr<StatePlan> plan_with_copies_;
  bool expects_copies_ = false;  // Whether replicas of tensors differed in the last save.
  std::set<std::string> warned_names_;
};

}  // namespace shardkeep
