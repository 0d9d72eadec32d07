#include "ckpt/dist/mesh.h"

#include <string_view>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

constexpr Axis kDenseAxes = Axis::kTp | Axis::kCp | Axis::kDp | Axis::kPp;
constexpr Axis kExpertAxes = Axis::kExpertTp | Axis::kEp | Axis::kExpertDp | Axis::kPp;

bool Includes(Axis all, Axis some) { return (all | some) == all; }

// Returns the size of a grid's fourth axis, given the `sizes` of the other three.
int Remaining(int world_size, std::string_view names, const std::array<int, 3>& sizes) {
  int remaining = world_size;
  for (const int size : sizes) {
    if (remaining % size != 0) {
      Fail(ErrorKind::kInvalidArgument,
           "the mesh does not fit {}: {} = {} x {} x {} must divide that number. Change these "
           "sizes, or the number of ranks.",
           Counted(world_size, "rank"), names, sizes[0], sizes[1], sizes[2]);
    }
    remaining /= size;
  }
  return remaining;
}

// Throws on all ranks unless all give the same `text`. All ranks must call this together.
void CheckAllSay(Communicator& world, const std::string& text, std::string_view what,
                 Timeout timeout) {
  const std::string first = world.Broadcast(text, 0, timeout);
  uint64_t odd = text == first ? world.size() : world.rank();
  world.AllReduce({&odd, 1}, Reduction::kMin, timeout);
  if (std::cmp_equal(odd, world.size())) return;
  Fail(ErrorKind::kInvalidArgument,
       "the ranks ask for different {}: {} on rank 0, but {} on rank {}. All must ask alike.", what,
       first, world.Broadcast(text, static_cast<int>(odd), timeout), odd);
}

// Agreement comes first, so that sizes that do not fit are refused on all ranks or none.
MeshLayout AgreedLayout(Communicator& world, const MeshSizes& sizes, Timeout timeout) {
  CheckAllSay(world,
              fmt::format("tp={},cp={},ep={},dp={},pp={},etp={}", sizes.tp, sizes.cp, sizes.ep,
                          sizes.dp, sizes.pp, sizes.expert_tp),
              "meshes", timeout);
  return {sizes, world.size()};
}

}  // namespace

std::string AxisName(Axis axes) {
  constexpr std::array<std::string_view, 7> kNames = {"tp", "cp", "dp", "etp", "ep", "edp", "pp"};
  std::string name;
  for (size_t bit = 0; bit < kNames.size(); ++bit) {
    if (!Includes(axes, static_cast<Axis>(1 << bit))) continue;
    name += fmt::format("{}{}", name.empty() ? "" : "-", kNames[bit]);
  }
  return name;
}

MeshLayout::MeshLayout(const MeshSizes& sizes, int world_size) : world_size_(world_size) {
  const int expert_tp = sizes.expert_tp == 0 ? sizes.tp : sizes.expert_tp;
  for (const auto& [name, size] : {std::pair("the number of ranks", world_size),
                                   {"tp", sizes.tp},
                                   {"cp", sizes.cp},
                                   {"ep", sizes.ep},
                                   {"pp", sizes.pp},
                                   {"etp", expert_tp}}) {
    if (size < 1) Fail(ErrorKind::kInvalidArgument, "{} is {}, but must be 1 or more.", name, size);
  }
  const int dp = Remaining(world_size, "tp x cp x pp", {sizes.tp, sizes.cp, sizes.pp});
  if (sizes.dp != 0 && sizes.dp != dp) {
    Fail(ErrorKind::kInvalidArgument,
         "dp is {}, but tp={}, cp={} and pp={} on {} leave dp={}. Leave dp out to take what "
         "remains.",
         sizes.dp, sizes.tp, sizes.cp, sizes.pp, Counted(world_size, "rank"), dp);
  }
  const int expert_dp = Remaining(world_size, "etp x ep x pp", {expert_tp, sizes.ep, sizes.pp});
  dense_ = {{{Axis::kTp, sizes.tp}, {Axis::kCp, sizes.cp}, {Axis::kDp, dp}, {Axis::kPp, sizes.pp}}};
  experts_ = {{{Axis::kExpertTp, expert_tp},
               {Axis::kEp, sizes.ep},
               {Axis::kExpertDp, expert_dp},
               {Axis::kPp, sizes.pp}}};
}

const MeshLayout::Grid& MeshLayout::GridOf(Axis axes) const {
  if (Includes(kDenseAxes, axes)) return dense_;
  if (Includes(kExpertAxes, axes)) return experts_;
  Fail(ErrorKind::kInvalidArgument, "the axes {} are not of one grid. Choose among {} or among {}.",
       AxisName(axes), AxisName(kDenseAxes), AxisName(kExpertAxes));
}

int MeshLayout::size(Axis axes) const {
  int product = 1;
  for (const Dimension& each : GridOf(axes)) product *= Includes(axes, each.axis) ? each.size : 1;
  return product;
}

// Returns the index that the coordinates of `rank` make along `axes`, or along the remaining axes
// if `others` is true.
int MeshLayout::IndexAlong(Axis axes, bool others, int rank) const {
  if (rank < 0 || rank >= world_size_) {
    Fail(ErrorKind::kInvalidArgument, "there is no rank {} in a mesh of {}.", rank,
         Counted(world_size_, "rank"));
  }
  int index = 0;
  int weight = 1;
  for (const Dimension& each : GridOf(axes)) {
    if (Includes(axes, each.axis) != others) {
      index += rank % each.size * weight;
      weight *= each.size;
    }
    rank /= each.size;
  }
  return index;
}

int MeshLayout::LocalRank(Axis axes, int rank) const { return IndexAlong(axes, false, rank); }

int MeshLayout::GroupIndex(Axis axes, int rank) const { return IndexAlong(axes, true, rank); }

std::vector<int> MeshLayout::Members(Axis axes, int rank) const {
  const int group = GroupIndex(axes, rank);
  std::vector<int> members(size(axes));
  for (size_t i = 0; i < members.size(); ++i) {
    int inside = static_cast<int>(i);
    int outside = group;
    int stride = 1;
    for (const Dimension& each : GridOf(axes)) {
      int& index = Includes(axes, each.axis) ? inside : outside;
      members[i] += index % each.size * stride;
      index /= each.size;
      stride *= each.size;
    }
  }
  return members;
}

DeviceMesh::DeviceMesh(Communicator* world, const MeshSizes& sizes, Timeout timeout)
    : world_(world != nullptr ? world : &SingleProcess()),
      timeout_(timeout),
      layout_(AgreedLayout(*world_, sizes, timeout)) {}

Communicator& DeviceMesh::Group(Axis axes) {
  std::unique_ptr<Communicator>& group = groups_[axes];
  if (!group) {
    CheckAllSay(*world_, AxisName(axes), "groups", timeout_);
    group = world_->Split(layout_.GroupIndex(axes, world_->rank()), local_rank(axes), timeout_);
  }
  return *group;
}

}  // namespace shardkeep
