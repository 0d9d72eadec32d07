// Writing a native checkpoint from memory, in the two parts between which training may go on.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/state_dict.h"
#include "ckpt/native/state_plan.h"
#include "ckpt/save_options.h"

namespace shardkeep {

// All that a save takes from one rank's state.
struct Capture {
  struct Stored {
    Piece piece;
    bool is_on_device = false;
    // The DigestTerm that the device has found, which the written bytes must have too.
    std::optional<uint64_t> device_term;
  };

  std::vector<Stored> stored;      // For each of StatePlan::stored().
  std::vector<uint64_t> compared;  // The DigestTerm of each of StatePlan::compared().
  std::map<std::string, StateDict::Object> objects;
  std::shared_ptr<DeviceMemory> device;
};

// `pieces` are those of `state`, or copies of them. With a snapshot, the result does not depend on
// their memory. Replicas that another rank stores are read but never copied. The state's
// device has been ordered after the caller.
Capture CaptureState(const StatePlan& plan, const StateDict& state,
                     std::span<const TypedPiece> pieces, Snapshot* snapshot, int threads);

// Collective. Has the guarantees of Save.
void WriteCapture(StatePlan& plan, const Capture& capture, const std::string& path,
                  const Context& context, const SaveOptions& options);

// Collective. A whole blocking save, which reuses `plan` if it still fits.
void WriteState(std::unique_ptr<StatePlan>& plan, const StateDict& state, const std::string& path,
                const Context& context, const SaveOptions& options);

}  // namespace shardkeep
