#include "convert/formats/megatron/export.h"

#include <algorithm>
#include <utility>

#include "convert/formats/dcp/dcp_export.h"
#include "convert/formats/megatron/classes.h"
#include "convert/formats/megatron/directory.h"
#include "convert/formats/megatron/export_state.h"
#include "convert/formats/torch/torch_export.h"
#include "convert/model/megatron/arguments.h"
#include "convert/model/megatron/optimizer_keys.h"
#include "convert/model/megatron/state.h"
#include "convert/model/megatron/weights.h"
#include "convert/transform/derivation.h"

namespace shardkeep {
namespace megatron {
namespace {

// Megatron-Core before 0.19 needs all four keys in metadata.json, and later versions accept them.
constexpr const char* kBackendText =
    R"({"sharded_backend": "torch_dist", "sharded_backend_version": 1, )"
    R"("common_backend": "torch", "common_backend_version": 1})";

// Returns the chunks of tensor `index`, grouped by layer. A loader reads each chunk that it touches
// whole, so chunks follow what single ranks hold. No chunk splits a stored row of the source, since
// each part would read the whole row again.
std::vector<std::vector<Box>> ChunksByLayer(const Source& source, size_t index,
                                            const Parallelism& sizes) {
  const TensorInfo& tensor = source.tensors()[index];
  if (IsOptimizerBucket(tensor) && tensor.shape.size() == 1) {
    constexpr int64_t kChunkElements = 16 * kMiB;
    std::vector<std::vector<Box>> chunks;
    for (int64_t at = 0; at < tensor.shape[0]; at += kChunkElements)
      chunks.push_back({Box{{at}, {std::min(kChunkElements, tensor.shape[0] - at)}}});
    return chunks;
  }
  const std::optional<StateKey> state = StateKey::Parse(tensor.name);
  const std::string& name = state ? state->weight : tensor.name;
  const WeightKey key(name);
  Dims grid = tensor.shape;
  grid.resize(std::min(key.leading_dims(), grid.size()));
  if (ElementsPerPack(tensor.dtype) != 1 || ElementCount(grid) > kMaxParameters)
    return {{WholeBox(tensor.shape)}};
  const TpCut cut = TpCutOf(key);
  const bool is_gated = IsGatedIn(source, name, tensor.shape);
  int64_t tp = key.is_expert() ? sizes.expert_tp : sizes.tp;
  if (cut != TpCut::kRows || source.IsTransposed(index) ||
      RankBoxes(tensor.shape, Dims(grid.size()), cut, is_gated, tp, 0).empty()) {
    tp = 1;
  }
  std::vector<std::vector<Box>> chunks(key.is_stacked() && !grid.empty() ? grid[0] : 1);
  for (const Dims& leading : Positions(grid)) {
    std::vector<Box>& layer = chunks[chunks.size() > 1 ? leading[0] : 0];
    for (int64_t rank = 0; rank < tp; ++rank) {
      for (Box& box : RankBoxes(tensor.shape, leading, cut, is_gated, tp, rank))
        layer.push_back(std::move(box));
    }
  }
  return chunks;
}

// Assigns the chunks to `file_count` files. Each file gets consecutive layers, as a pipeline stage
// would.
SavePlan PlanChunks(const Source& source, const Parallelism& sizes, int64_t file_count) {
  std::vector<RankDescription> files(file_count);
  RankDescription names;
  int64_t next_file = 0;
  for (size_t index = 0; index < source.tensors().size(); ++index) {
    const TensorInfo& tensor = source.tensors()[index];
    names.Add(tensor, {});
    if (tensor.size_bytes() == 0) continue;
    const std::vector<std::vector<Box>> layers = ChunksByLayer(source, index, sizes);
    std::vector<std::vector<Box>> boxes(file_count);
    for (int64_t i = 0; i < std::ssize(layers); ++i) {
      const int64_t file =
          layers.size() > 1 ? i * file_count / std::ssize(layers) : next_file++ % file_count;
      boxes[file].insert(boxes[file].end(), layers[i].begin(), layers[i].end());
    }
    for (int64_t file = 0; file < file_count; ++file) {
      if (!boxes[file].empty()) files[file].Add(tensor, std::move(boxes[file]));
    }
  }
  SavePlanner planner;
  planner.Add(0, names);
  for (int file = 0; file < file_count; ++file) planner.Add(file, files[file]);
  return std::move(planner).Finish();
}

// Returns whether `object` goes into common.pt. Every rank loads all of that file and merges it
// with what it asked for, so large objects and those with the names of sharded state become DCP
// items of their own.
bool IsCommon(const ObjectInfo& object) {
  return !IsModelKey(object.name) && object.name != "rng_state" &&
         !IsShardedObjectName(object.name) && !IsFileObject(object) &&
         object.size_bytes <= 64 * kMiB;
}

// Megatron-Bridge looks for its settings in a file of the iteration.
bool IsBridgeSettings(const ObjectInfo& object) {
  return object.name == kBridgeSettingsObject && IsFileObject(object);
}

SourcePtr ShardedPart(const SourcePtr& state) {
  Derivation derivation(state);
  std::erase_if(derivation.objects, [](const auto& object) {
    return IsCommon(object.info) || IsBridgeSettings(object.info);
  });
  for (Derivation::Tensor& tensor : derivation.tensors) tensor.info.alias_of.reset();
  for (const ObjectInfo& object : state->objects()) {
    if (object.name.starts_with(kRandomStatePrefix))
      derivation.SetValue(object.name, WithNumpyKeys(state->ReadObject(object.name)));
  }
  return std::move(derivation).Finish();
}

}  // namespace
}  // namespace megatron

MegatronExport PlanMegatronExport(const SourcePtr& source, const std::optional<Layout>& layout,
                                  const Context& context) {
  using namespace megatron;
  const SourcePtr state = StateForExport(source, layout, context);
  Value::Entries common;
  for (const ObjectInfo& object : state->objects()) {
    if (IsCommon(object)) common.emplace_back(object.name, state->ReadObject(object.name));
  }
  const SourcePtr sharded = ShardedPart(state);

  const Parallelism sizes = ParallelismOf(state->ReadObject("args"), source->path());
  const SavePlan plan =
      PlanChunks(*sharded, sizes, std::max<int64_t>(sizes.pp, context.group().size()));
  const Value stored_iteration = ObjectOrNone(*state, "iteration");
  const int64_t iteration = IntOf(&stored_iteration).value_or(0);
  const std::string release(kReleaseName);
  const std::string prefix = (iteration > 0 ? IterationName(iteration) : release) + "/";
  std::vector<ExportFile> files =
      PlanDcpExport(*sharded, plan, context, {prefix, ShardedClasses(), {}});
  files.push_back(TorchSaveFile(prefix + std::string(kCommonFileName), *sharded,
                                Value::Dict(std::move(common)), CommonClasses()));
  for (const ObjectInfo& object : state->objects()) {
    if (!IsBridgeSettings(object)) continue;
    files.push_back(TextFile(prefix + object.name.substr(kFilePrefix.size()),
                             state->ReadObject(object.name).AsBytes()));
  }
  files.push_back(TextFile(prefix + std::string(kBackendFileName), kBackendText));
  files.push_back(
      TextFile(std::string(kTrackerName), iteration > 0 ? std::to_string(iteration) : release));
  for (ExportFile& file : files) KeepAlive(file, sharded);
  return {state, std::move(files)};
}

}  // namespace shardkeep
