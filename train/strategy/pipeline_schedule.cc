#include "train/strategy/pipeline_schedule.h"

#include <algorithm>
#include <map>
#include <optional>
#include <stdexcept>
#include <utility>

namespace shardkeep::train {
namespace {

// Returns how many micro-batches pass through a chunk before the next chunk's turn. It avoids a
// last group that is smaller than the pipeline, which would leave stages waiting for each other.
int GroupSize(const PipelineShape& shape) {
  for (int size = shape.stages; size < shape.micro_batches; ++size) {
    const int rest = shape.micro_batches % size;
    if (rest == 0 || rest >= shape.stages) return size;
  }
  return shape.micro_batches;
}

struct Place {
  int stage = 0;
  Unit unit;

  friend auto operator<=>(const Place&, const Place&) = default;
};

// Returns where the same micro-batch is `distance` model parts later in its forward or backward
// pass, or nothing if that is outside the model.
std::optional<Place> Along(const PipelineShape& shape, Place place, int distance) {
  const int part =
      place.unit.chunk * shape.stages + place.stage + (place.unit.backward ? -distance : distance);
  if (part < 0 || part >= shape.stages * shape.chunks) return std::nullopt;
  place.stage = part % shape.stages;
  place.unit.chunk = part / shape.stages;
  return place;
}

// Returns the time at which each unit would end if a backward pass took twice as long as a forward
// pass.
std::map<Place, int64_t> SimulateEnds(const PipelineShape& shape) {
  struct Stage {
    std::vector<Unit> units;
    size_t next = 0;
    int64_t time = 0;
  };
  std::vector<Stage> stages(shape.stages);
  for (int i = 0; i < shape.stages; ++i) stages[i].units = OrderOfUnits(shape, i);

  std::map<Place, int64_t> ends;
  while (ends.size() < stages.size() * stages[0].units.size()) {
    const size_t done = ends.size();
    for (int i = 0; i < shape.stages; ++i) {
      for (Stage& stage = stages[i]; stage.next < stage.units.size(); ++stage.next) {
        const Place place{i, stage.units[stage.next]};
        if (const std::optional<Place> before = Along(shape, place, -1)) {
          const auto input = ends.find(*before);
          if (input == ends.end()) break;
          stage.time = std::max(stage.time, input->second);
        }
        stage.time += place.unit.backward ? 2 : 1;
        ends[place] = stage.time;
      }
    }
    if (ends.size() == done) throw std::logic_error("the pipeline's stages wait for each other");
  }
  return ends;
}

}  // namespace

std::vector<Unit> OrderOfUnits(const PipelineShape& shape, int stage) {
  const int group = GroupSize(shape);
  std::vector<Unit> forwards;
  for (int first = 0; first < shape.micro_batches; first += group) {
    for (int chunk = 0; chunk < shape.chunks; ++chunk) {
      for (int i = first; i < std::min(first + group, shape.micro_batches); ++i) {
        forwards.push_back({i, chunk});
      }
    }
  }
  if (!shape.with_backward) return forwards;

  const int later_stages = shape.stages - stage - 1;
  const int count = static_cast<int>(forwards.size());
  const int warm_up = std::min(
      count, shape.chunks == 1 ? later_stages : 2 * later_stages + (shape.chunks - 1) * group);
  std::vector<Unit> units(forwards.begin(), forwards.begin() + warm_up);
  for (int i = 0; i < count; ++i) {
    if (warm_up + i < count) units.push_back(forwards[warm_up + i]);
    units.push_back({forwards[i].micro_batch, shape.chunks - 1 - forwards[i].chunk, true});
  }
  return units;
}

std::vector<Action> PlanStage(const PipelineShape& shape, int stage) {
  // Actions are sorted by the time that their unit ends, and then by the sender. So a receive is
  // posted before the computation during which its data is due.
  constexpr int kBeforeTransfers = -1;
  std::map<std::pair<int64_t, int>, Action> timeline;
  for (const auto& [place, end] : SimulateEnds(shape)) {
    const std::optional<Place> next = Along(shape, place, 1);
    if (place.stage == stage) {
      timeline[{end, kBeforeTransfers}] = {Action::Kind::kCompute, place.unit};
      if (next) timeline[{end, stage}] = {Action::Kind::kSend, place.unit, next->stage};
    } else if (next && next->stage == stage) {
      timeline[{end, place.stage}] = {Action::Kind::kReceive, next->unit, place.stage};
    }
  }
  std::vector<Action> actions;
  actions.reserve(timeline.size());
  for (const auto& [time, action] : timeline) actions.push_back(action);
  return actions;
}

}  // namespace shardkeep::train
