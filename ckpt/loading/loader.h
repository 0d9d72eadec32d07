// Does the work of Load in two parts, so that a resume can look at the names before memory is
// written.
#pragma once

#include "ckpt/context.h"
#include "ckpt/load.h"
#include "ckpt/loading/load_request.h"
#include "ckpt/model/source.h"
#include "ckpt/model/state_dict.h"
#include "ckpt/sharing/shared_load.h"

namespace shardkeep {

// The constructor and Read are collective. The constructor's arguments are borrowed.
class Loader {
 public:
  // Checks names, dtypes and shapes, and writes no memory.
  Loader(StateDict& state, const Source& source, const Context& context,
         const LoadOptions& options);

  void Read();

  const LoadReport& report() const { return report_; }

 private:
  void ChooseOwnOrFirstCopies(bool is_strict);
  std::vector<LoadTargets> Targets() const;
  void ReadAlone(const LoadTargets& targets, ProgressMeter& meter,
                 const std::function<void(size_t tensor)>& on_overflow) const;
  void RefuseOverflows(std::vector<uint64_t> flags) const;

  StateDict& state_;
  SourcePtr requested_;  // The caller's source, with this rank's own copies where they differ.
  // `requested_`, but with the first copy of each value for which some rank has no copy of its own.
  SourcePtr source_;
  const Context& context_;
  std::optional<LoadRequest> request_;
  LoadReport report_;
};

}  // namespace shardkeep
