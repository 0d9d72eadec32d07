// Describes one rank's training state to Save and Load.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/sharding.h"
#include "ckpt/model/tensor.h"
#include "ckpt/model/value.h"

namespace shardkeep {

class DeviceMemory;  // Its definition is in ckpt/device/device_memory.h.

// What a save does when several ranks hold the same box of a tensor, or the same object.
enum class Replicas : uint8_t {
  kCompare,  // The replicas must be equal, or the save fails.
  // The lowest rank's replica is stored. That suits values that differ by design, as in BatchNorm.
  kTakeFirst,
  // Each distinct copy is stored, with the ranks that hold it. A load by the same ranks in the same
  // layout gives each its own, and any other reader must choose with LoadOptions::take_first.
  kKeepAll,
};

struct TensorOptions {
  Attributes attributes;
  Replicas replicas = Replicas::kCompare;
  // Whether each rank has its own tensor of this name. Such a tensor loads only on the same number
  // of ranks, unless LoadOptions::take_first covers it.
  bool per_rank = false;
  // The strides of the local array, in elements. If this is empty, the array is row-major with no
  // gaps.
  Dims strides;
  // Whether the memory is a copy that stays unchanged until the save has ended, such as a staging
  // buffer that the caller has filled. An asynchronous save then makes no second copy.
  bool is_snapshot = false;
  // The device that holds the memory, from OpenCudaMemory, or null for the host. A state has at
  // most one device. A tensor may have some pieces there and others on the host.
  std::shared_ptr<DeviceMemory> device;
};

// One rank's view of a training state: which parts of which tensors it holds, and where. The same
// description serves Save and Load. Tensor memory is borrowed and must outlive those calls.
// Methods throw Error (kInvalidArgument) for a description that contradicts itself.
// Copies of a state share one list of tensors until either adds a tensor, so a copy is cheap.
class StateDict {
 public:
  struct Tensor {
    TensorInfo info;
    std::vector<Piece> pieces;  // The pieces that this rank holds. None of them is empty.
    Replicas replicas = Replicas::kCompare;
    bool per_rank = false;
    bool read_only = false;
    bool is_snapshot = false;  // Whether all pieces were added with TensorOptions::is_snapshot.
    std::vector<bool> is_on_device;  // Whether each of `pieces` is in the device's memory.
  };

  struct Object {
    Value value;
    bool per_rank = false;
    Replicas replicas = Replicas::kCompare;
  };

  // Adds the tensors that `sharding` lists, held in the local array at `data`. A tensor may be
  // added again with more parts, as when it spans several buckets.
  void Add(const Sharding& sharding, DType dtype, void* data, const TensorOptions& options = {});

  // Adds tensors as the other overload does, in memory that can be saved but not loaded into.
  void Add(const Sharding& sharding, DType dtype, const void* data,
           const TensorOptions& options = {});

  // Adds `pieces` of the tensor `name`, whose global shape is `shape`, for a caller that computes
  // its own boxes and strides.
  void AddPieces(const std::string& name, DType dtype, const Dims& shape, std::vector<Piece> pieces,
                 const TensorOptions& options = {});

  // Makes `name` a second name for the tensor `target`, which some rank must add.
  void AddAlias(const std::string& name, const std::string& target);

  // Sets the object `name` to `value`, for a save. Before a load, call it without a value to ask
  // for the stored one.
  void SetObject(const std::string& name, Value value = {}, Replicas replicas = Replicas::kCompare);

  // Sets or asks for an object as SetObject does, but one that differs by rank, such as a random
  // generator's state.
  void SetPerRankObject(const std::string& name, Value value = {});

  // Returns the value of the object `name`. Throws Error (kNotFound) if the state has none.
  const Value& object(const std::string& name) const;

  // Returns the tensors by name. Adding a tensor invalidates all references into the result.
  const std::map<std::string, Tensor>& tensors() const;
  // Returns the tensors as they are now, whatever becomes of this state. It is null if there are
  // none.
  std::shared_ptr<const std::map<std::string, Tensor>> shared_tensors() const { return tensors_; }
  const std::map<std::string, std::string>& aliases() const { return aliases_; }
  const std::map<std::string, Object>& objects() const { return objects_; }
  // Returns the state's device, or null if all tensors are on the host.
  const std::shared_ptr<DeviceMemory>& device() const { return device_; }

 private:
  // Returns the tensors for a change, after copying them if they are shared.
  std::map<std::string, Tensor>& OwnTensors();

  std::shared_ptr<std::map<std::string, Tensor>> tensors_;
  std::map<std::string, std::string> aliases_;
  std::map<std::string, Object> objects_;
  std::shared_ptr<DeviceMemory> device_;
};

// Returns the name under which a per-rank tensor or object is stored, such as "rng@rank2of8".
std::string PerRankName(std::string_view name, int rank, int rank_count);

// Returns the number of ranks that saved `stored`, if it is a PerRankName of `name`.
std::optional<int64_t> PerRankCount(std::string_view stored, std::string_view name);

}  // namespace shardkeep
