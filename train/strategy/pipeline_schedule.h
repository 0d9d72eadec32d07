// What each pipeline stage does, and in which order. Pure planning.
#pragma once

#include <cstdint>
#include <vector>

namespace shardkeep::train {

// Chunk c of stage r is part c · stages + r of the model.
struct PipelineShape {
  int stages = 1;
  int chunks = 1;  // More than 1 only with several stages.
  int micro_batches = 1;
  bool with_backward = true;
};

// One micro-batch's way through one of a stage's chunks.
struct Unit {
  int micro_batch = 0;
  int chunk = 0;
  bool backward = false;

  friend auto operator<=>(const Unit&, const Unit&) = default;
};

// Megatron's 1F1B order, interleaved if there are several chunks. Unlike Megatron's, it exists for
// any number of micro-batches.
std::vector<Unit> OrderOfUnits(const PipelineShape& shape, int stage);

struct Action {
  enum class Kind : uint8_t {
    kCompute,
    kSend,     // The result of `unit`.
    kReceive,  // The input of `unit`.
  };

  Kind kind = Kind::kCompute;
  Unit unit;
  int peer = 0;
};

// The units with their transfers. All stages issue transfers in one order, that of a simulated run,
// so none deadlocks even if a send waits for its receive.
std::vector<Action> PlanStage(const PipelineShape& shape, int stage);

}  // namespace shardkeep::train
