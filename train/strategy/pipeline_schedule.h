// Plans what each pipeline stage does, and in which order. Nothing here touches a device.
#pragma once

#include <cstdint>
#include <vector>

namespace shardkeep::train {

// The sizes of a pipeline. The model is cut into stages · chunks parts, and chunk c of stage r is
// part c · stages + r.
struct PipelineShape {
  int stages = 1;
  int chunks = 1;  // The chunks on each stage. There may be more than 1 only with several stages.
  int micro_batches = 1;
  bool with_backward = true;
};

// One unit of work: the forward or the backward pass of one micro-batch through one of a stage's
// chunks.
struct Unit {
  int micro_batch = 0;
  int chunk = 0;
  bool backward = false;

  friend auto operator<=>(const Unit&, const Unit&) = default;
};

// Returns the units of `stage` in Megatron's 1F1B order, which is interleaved if there are several
// chunks. Unlike Megatron's, the order exists for any number of micro-batches.
std::vector<Unit> OrderOfUnits(const PipelineShape& shape, int stage);

struct Action {
  enum class Kind : uint8_t {
    kCompute,
    kSend,     // Sends the result of `unit` to the stage `peer`.
    kReceive,  // Receives the input of `unit` from the stage `peer`.
  };

  Kind kind = Kind::kCompute;
  Unit unit;
  int peer = 0;
};

// Returns the units of `stage` in order, together with their sends and receives. All stages issue
// transfers in one order, that of a simulated step, so none deadlocks even if a send waits for its
// receive.
std::vector<Action> PlanStage(const PipelineShape& shape, int stage);

}  // namespace shardkeep::train
