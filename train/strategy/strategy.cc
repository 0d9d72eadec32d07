#include "train/strategy/strategy.h"

#include <deque>

namespace shardkeep::train {
namespace {

constexpr int64_t kTotalCount = sizeof(Totals) / sizeof(double);
// Sends in flight are limited, since a stage that only sends, as the first does in evaluation,
// would otherwise keep every output.
constexpr size_t kMostSendsInFlight = 2;

DataParallelGroups ConnectReplicas(Topology& topology, int distributed_size) {
  constexpr Axis kReplicas = Axis::kCp | Axis::kDp;
  const int size = distributed_size > 0 ? distributed_size : topology.mesh().size(kReplicas);
  const int rank = topology.rank(kReplicas);
  const Parallelism& sizes = topology.sizes();
  // A stage with one chunk has used all its weights by the time that it first sends.
  return {.distributed = &topology.Subgroup(kReplicas, rank / size),
          .redundant = &topology.Subgroup(kReplicas, rank % size),
          .interleaves_with_others = sizes.tp > 1 || sizes.cp > 1 || sizes.vpp > 1};
}

struct Transfer {
  Buffer buffer;
  Collectives::Ticket ticket = 0;
};

}  // namespace

// The state of the micro-batches during one call of Run.
struct Strategy::InFlight {
  std::vector<std::unique_ptr<Model::Batch>> batches;
  // The tapes, by micro-batch and chunk.
  std::map<std::pair<int, int>, std::unique_ptr<Model::Tape>> tapes;
  std::map<Unit, Transfer> inputs;
};

Strategy::Strategy(const Architecture& architecture, const StrategyOptions& options, Device& device,
                   const Context& context)
    : device_(device),
      memory_(device),
      topology_(options.parallelism, device, context),
      model_(architecture.Build(options.model, topology_, device, memory_)),
      buckets_(model_->parameters(), options.buckets,
               ConnectReplicas(topology_, options.distributed_size), device, memory_),
      totals_(memory_.Zeros(DType::kF64, 1, kTotalCount)) {}

void Strategy::Begin(const Pass& pass) {
  pass_ = pass;
  device_.ops().Zero(totals_);
  if (pass.with_backward) buckets_.ZeroGrads();
}

const std::vector<Action>& Strategy::PlanFor(int micro_batches) {
  std::vector<Action>& plan = plans_[{micro_batches, pass_.with_backward}];
  if (plan.empty()) {
    const Parallelism& sizes = topology_.sizes();
    plan = PlanStage({sizes.pp, sizes.vpp, micro_batches, pass_.with_backward},
                     topology_.rank(Axis::kPp));
  }
  return plan;
}

void Strategy::Run(std::span<const MicroBatch> micro_batches) {
  InFlight in_flight{.batches = model_->DataStep(micro_batches)};
  Collectives& pipeline = topology_.pipeline();
  std::deque<Transfer> sends;
  Buffer result;
  for (const auto& [kind, unit, peer] : PlanFor(static_cast<int>(micro_batches.size()))) {
    if (kind == Action::Kind::kReceive) {
      Transfer& input = in_flight.inputs[unit];
      input.buffer = model_->NewInput(unit, *in_flight.batches[unit.micro_batch]);
      input.ticket = pipeline.Receive(input.buffer, peer);
    } else if (kind == Action::Kind::kSend) {
      const Collectives::Ticket ticket = pipeline.Send(result, peer);
      sends.push_back({std::exchange(result, {}), ticket});
    } else {
      for (; sends.size() > kMostSendsInFlight; sends.pop_front()) {
        pipeline.Await(sends.front().ticket);
      }
      Transfer input = std::move(in_flight.inputs[unit]);
      in_flight.inputs.erase(unit);
      pipeline.Await(input.ticket);
      Notify(&Callback::OnMicroBatchStart, unit);
      result = Compute(unit, std::move(input.buffer), in_flight);
      Notify(&Callback::OnMicroBatchEnd, unit);
    }
  }
  if (!sends.empty()) pipeline.Await(sends.back().ticket);
  if (pass_.with_backward) buckets_.FinishReduction();
}

// Runs the forward or backward pass of `unit`, and returns what must be sent to another stage, if
// anything.
Buffer Strategy::Compute(const Unit& unit, Buffer input, InFlight& in_flight) {
  const Model::Batch& batch = *in_flight.batches[unit.micro_batch];
  std::unique_ptr<Model::Tape>& tape = in_flight.tapes[{unit.micro_batch, unit.chunk}];
  if (unit.backward) {
    const bool is_last = unit.micro_batch + 1 == std::ssize(in_flight.batches);
    Buffer grad = model_->Backward(unit.chunk, batch, pass_, *tape, std::move(input),
                                   [&](const Parameter& parameter) {
                                     if (is_last) buckets_.MarkDone(parameter);
                                   });
    tape.reset();
    return grad;
  }

  Buffer output =
      model_->Forward(unit.chunk, batch, pass_, std::move(input), tape,
                      [&](std::span<Parameter* const> used) { buckets_.gathers().Await(used); });
  const Parallelism& sizes = topology_.sizes();
  if (unit.chunk + 1 < sizes.vpp || topology_.rank(Axis::kPp) + 1 < sizes.pp) return output;
  Notify(&Callback::OnOutput, unit.micro_batch, output);
  model_->ReduceLoss(batch, pass_, output, totals_.Columns(0, 2));
  if (pass_.with_backward) {
    in_flight.inputs[{unit.micro_batch, unit.chunk, true}].buffer = std::move(output);
  }
  return {};
}

void Strategy::Finish() { topology_.world().Await(topology_.world().AllReduce(totals_)); }

void Strategy::FinishWithUpdate(DistributedAdam& optimizer, float lr) {
  const Matrix labels = totals_.Columns(1, 1);
  const Matrix squares = totals_.Columns(2, 1);
  optimizer.AddSquares(squares);
  Finish();
  Notify(&Callback::OnOptimizerStep);
  optimizer.Step(lr, squares, labels);
}

Totals Strategy::Try(const MicroBatch& batch, DistributedAdam& optimizer) {
  std::vector<Callback*> callbacks = std::exchange(callbacks_, {});
  Begin({.with_backward = true});
  Run({&batch, 1});
  optimizer.AddSquares(totals_.Columns(2, 1));
  Finish();
  callbacks_ = std::move(callbacks);
  return ReadTotals();
}

Totals Strategy::ReadTotals() {
  Totals totals;
  device_.WaitFor(device_.Download(totals_, &totals));
  return totals;
}

}  // namespace shardkeep::train
