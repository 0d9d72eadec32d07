// The ranks of a job as a grid with named axes, in Megatron's order: the leftmost of
// tp-cp-ep-dp-pp varies fastest. There are two grids over the same ranks, which share pp:
//
//   dense:   rank = tp  + TP  * (cp + CP * (dp  + DP  * pp))
//   experts: rank = etp + ETP * (ep + EP * (edp + EDP * pp))
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ckpt/dist/communicator.h"

namespace shardkeep {

// One axis, or several of one grid joined by `|`. For example, weights are replicated over kDp |
// kCp, while samples are divided over kDp alone.
enum class Axis : uint8_t {
  kTp = 1,
  kCp = 2,
  kDp = 4,
  kExpertTp = 8,
  kEp = 16,
  kExpertDp = 32,
  kPp = 64,
};

constexpr Axis operator|(Axis a, Axis b) {
  return static_cast<Axis>(static_cast<uint8_t>(a) | static_cast<uint8_t>(b));
}

// Returns the name of `axes`, such as "tp" or "cp-dp".
std::string AxisName(Axis axes);

// The number of ranks along each axis: tensor, context, expert, data and pipeline parallelism.
struct MeshSizes {
  int tp = 1;
  int cp = 1;
  int ep = 1;
  int dp = 0;  // With 0, dp takes the ranks that remain, as the experts' dp always does.
  int pp = 1;
  int expert_tp = 0;  // With 0, the experts' tp is the same as `tp`.
};

// Computes the groups of a mesh, without any communication. The group of a rank along some axes
// consists of the ranks that differ from it only along those. Methods are safe from any thread.
// They throw Error (kInvalidArgument) for sizes that do not fit the world, axes of both grids at
// once, or a rank outside the world.
class MeshLayout {
 public:
  MeshLayout(const MeshSizes& sizes, int world_size);

  int world_size() const { return world_size_; }
  int size(Axis axes) const;

  // Members returns the ranks in the group of `rank`, in ascending order. LocalRank returns the
  // index of `rank` among them.
  std::vector<int> Members(Axis axes, int rank) const;
  int LocalRank(Axis axes, int rank) const;

  // Returns which of the world_size() / size(axes) groups contains `rank`. The groups are ordered
  // by their first members.
  int GroupIndex(Axis axes, int rank) const;

 private:
  struct Dimension {
    Axis axis;
    int size;
  };
  using Grid = std::array<Dimension, 4>;

  const Grid& GridOf(Axis axes) const;
  int IndexAlong(Axis axes, bool others, int rank) const;

  int world_size_;
  Grid dense_;
  Grid experts_;
};

// One rank's place in a layout, and the communicators of its groups. Only one thread may use it at
// a time.
class DeviceMesh {
 public:
  // Lays out the ranks of `world`, which is borrowed, or is null for this process alone. Throws
  // Error (kInvalidArgument) on every rank if the sizes do not fit, or differ between ranks. All
  // ranks must call this together.
  DeviceMesh(Communicator* world, const MeshSizes& sizes,
             Timeout timeout = std::chrono::minutes(30));

  const MeshLayout& layout() const { return layout_; }
  int size(Axis axes) const { return layout_.size(axes); }
  int local_rank(Axis axes) const { return layout_.LocalRank(axes, world_->rank()); }
  std::vector<int> members(Axis axes) const { return layout_.Members(axes, world_->rank()); }

  // Returns a communicator of the ranks members(axes), in that order. It is valid as long as the
  // mesh lives. The first call for each `axes` is collective over the whole world, so make it in
  // code that all ranks run.
  Communicator& Group(Axis axes);

 private:
  Communicator* world_;
  Timeout timeout_;
  MeshLayout layout_;
  std::map<Axis, std::unique_ptr<Communicator>> groups_;
};

}  // namespace shardkeep
