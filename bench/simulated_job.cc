#include "bench/simulated_job.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include <fmt/core.h>

namespace shardkeep::bench {
namespace {

constexpr int64_t kHidden = 16384;
constexpr int64_t kIntermediate = 53248;
constexpr int64_t kKeyValue = 1024;
constexpr int64_t kVocabulary = 128256;
constexpr int kUncut = -1;

struct Parameter {
  std::string name;
  Dims shape;
  int tp_dim = kUncut;
};

// Returns the parameters of pipeline stage `stage`, in the order of the model. The first and the
// last stages have one layer less where need be.
std::vector<Parameter> LlamaStage(int layers, int stage, int stages) {
  std::vector<Parameter> all;
  if (stage == 0) all.push_back({"embed_tokens.weight", {kVocabulary, kHidden}, 0});
  const Range slots = ChunkRange(layers + 2, stages, stage);
  for (int64_t layer = std::max<int64_t>(slots.begin - 1, 0);
       layer < std::min<int64_t>(slots.end - 1, layers); ++layer) {
    const auto add = [&](const char* name, Dims shape, int tp_dim) {
      all.push_back({fmt::format("layers.{}.{}.weight", layer, name), std::move(shape), tp_dim});
    };
    add("input_layernorm", {kHidden}, kUncut);
    add("self_attn.q_proj", {kHidden, kHidden}, 0);
    add("self_attn.k_proj", {kKeyValue, kHidden}, 0);
    add("self_attn.v_proj", {kKeyValue, kHidden}, 0);
    add("self_attn.o_proj", {kHidden, kHidden}, 1);
    add("post_attention_layernorm", {kHidden}, kUncut);
    add("mlp.gate_proj", {kIntermediate, kHidden}, 0);
    add("mlp.up_proj", {kIntermediate, kHidden}, 0);
    add("mlp.down_proj", {kHidden, kIntermediate}, 1);
  }
  if (stage == stages - 1) {
    all.push_back({"norm.weight", {kHidden}});
    all.push_back({"lm_head.weight", {kVocabulary, kHidden}, 0});
  }
  return all;
}

constexpr std::array kPrefixes = {"model.", "optimizer.exp_avg.", "optimizer.exp_avg_sq.",
                                  "optimizer.master."};

// Returns the weights, moments and master weights of `parameters`, sorted by name.
std::vector<TensorInfo> WithAdam(std::vector<Parameter> parameters) {
  std::ranges::sort(parameters, {}, &Parameter::name);
  std::vector<TensorInfo> tensors;
  for (const std::string prefix : kPrefixes) {
    for (const Parameter& parameter : parameters) {
      tensors.push_back({prefix + parameter.name, prefix == "model." ? DType::kBF16 : DType::kF32,
                         parameter.shape});
    }
  }
  return tensors;
}

SimulatedJob CutByRows(std::vector<TensorInfo> tensors, int ranks, int shards) {
  std::map<Dims, size_t> shapes;
  std::vector<size_t> shape_of;
  shape_of.reserve(tensors.size());
  for (const TensorInfo& tensor : tensors) {
    shape_of.push_back(shapes.try_emplace(tensor.shape, shapes.size()).first->second);
  }
  const auto add_boxes = [=](int rank, BoxPacker& packer) {
    std::vector<std::vector<Box>> boxes(shapes.size());
    for (const auto& [shape, number] : shapes) {
      const Range rows = ChunkRange(shape[0], shards, rank % shards);
      if (rows.empty()) continue;
      Box& box = boxes[number].emplace_back(WholeBox(shape));
      box.offset[0] = rows.begin;
      box.shape[0] = rows.size();
    }
    for (const size_t number : shape_of) packer.Add(boxes[number]);
  };
  return {.ranks = ranks,
          .tensors_of = [all = std::move(tensors)](int) { return all; },
          .add_boxes = add_boxes};
}

Box TensorParallelBox(const Parameter& parameter, int tp, int tp_rank) {
  Box box = WholeBox(parameter.shape);
  if (parameter.tp_dim == kUncut) return box;
  const Range range = ChunkRange(parameter.shape[parameter.tp_dim], tp, tp_rank);
  box.offset[parameter.tp_dim] = range.begin;
  box.shape[parameter.tp_dim] = range.size();
  return box;
}

// Returns the boxes of each of `shards` that `dp_rank` holds. Buckets fill from the last parameter
// to the first, and close at 128 million elements.
std::vector<std::vector<Box>> InWholeTensorBuckets(const std::vector<Box>& shards, int dp,
                                                   int dp_rank) {
  constexpr int64_t kBucketElements = 128'000'000;
  std::vector<std::vector<Box>> boxes(shards.size());
  for (size_t end = shards.size(); end > 0;) {
    size_t begin = end;
    int64_t elements = 0;
    while (begin > 0 && elements < kBucketElements) elements += ElementCount(shards[--begin].shape);
    const int64_t each = RoundUp(elements, int64_t{128} * dp) / dp;
    for (int64_t at = 0; end > begin; at += ElementCount(shards[end].shape)) {
      --end;
      const Range mine = Intersect({each * dp_rank - at, each * (dp_rank + 1) - at},
                                   {0, ElementCount(shards[end].shape)});
      if (!mine.empty()) boxes[end] = FlatRangeBoxes(shards[end], mine);
    }
  }
  return boxes;
}

std::vector<std::vector<Box>> InFixedBuckets(const std::vector<Box>& shards,
                                             int64_t bucket_elements, int dp, int dp_rank) {
  const int64_t each = RoundUp(bucket_elements / dp, 32);
  std::vector<std::vector<Box>> boxes;
  int64_t at = 0;
  for (const Box& shard : shards) {
    const int64_t elements = ElementCount(shard.shape);
    std::vector<Box>& mine = boxes.emplace_back();
    for (int64_t begin = RoundDown(at, each * dp) + each * dp_rank - at; begin < elements;
         begin += each * dp) {
      const Range range = Intersect({begin, begin + each}, {0, elements});
      if (!range.empty()) std::ranges::move(FlatRangeBoxes(shard, range), std::back_inserter(mine));
    }
    at += elements;
  }
  return boxes;
}

}  // namespace

SimulatedJob RowShards(int tensors, int ranks, int shapes) {
  std::vector<TensorInfo> all;
  all.reserve(tensors);
  for (int i = 0; i < tensors; ++i) {
    all.push_back({fmt::format("model.layers.{:06}.weight", i), DType::kF32,
                   Dims{int64_t{4} * ranks, 1024 + i % shapes}});
  }
  return CutByRows(std::move(all), ranks, ranks);
}

SimulatedJob LlamaFsdp(int layers, int ranks, int shards) {
  return CutByRows(WithAdam(LlamaStage(layers, 0, 1)), ranks, shards);
}

SimulatedJob LlamaFlatBuckets(int layers, int tp, int pp, int dp, int64_t bucket_elements) {
  struct Stage {
    std::vector<Parameter> parameters;
    std::vector<size_t> by_name;
  };
  std::vector<Stage> stages(pp);
  for (int i = 0; i < pp; ++i) {
    Stage& stage = stages[i];
    stage.parameters = LlamaStage(layers, i, pp);
    for (size_t k = 0; k < stage.parameters.size(); ++k) stage.by_name.push_back(k);
    std::ranges::sort(stage.by_name, {}, [&](size_t k) { return stage.parameters[k].name; });
  }
  const auto add_boxes = [=](int rank, BoxPacker& packer) {
    const Stage& stage = stages[rank / (tp * dp)];
    std::vector<Box> shards;
    shards.reserve(stage.parameters.size());
    for (const Parameter& parameter : stage.parameters) {
      shards.push_back(TensorParallelBox(parameter, tp, rank % tp));
    }
    const int dp_rank = rank / tp % dp;
    const std::vector<std::vector<Box>> flat =
        bucket_elements == 0 ? InWholeTensorBuckets(shards, dp, dp_rank)
                             : InFixedBuckets(shards, bucket_elements, dp, dp_rank);
    for (const size_t k : stage.by_name) packer.Add({&shards[k], 1});
    for (size_t moment = 1; moment < kPrefixes.size(); ++moment) {
      for (const size_t k : stage.by_name) packer.Add(flat[k]);
    }
  };
  return {.ranks = tp * pp * dp,
          .tensors_of = [=](int stage) { return WithAdam(stages[stage].parameters); },
          .stage_of = [=](int rank) { return rank / (tp * dp); },
          .add_boxes = add_boxes};
}

StateDict StateOf(const SimulatedJob& job, int rank) {
  static std::byte never_touched;
  BoxPacker packer;
  job.add_boxes(rank, packer);
  StateDict state;
  size_t place = 0;
  for (const TensorInfo& tensor : job.tensors_of(job.stage_of(rank))) {
    std::vector<Piece> pieces;
    packer.lists().ForEachBox(packer.pattern().at(place++), tensor.shape.size(), [&](FlatBox box) {
      pieces.push_back(DensePiece(ToBox(box), &never_touched));
    });
    state.AddPieces(tensor.name, tensor.dtype, tensor.shape, std::move(pieces));
  }
  return state;
}

int64_t Gathered::SizeBytes() const {
  int64_t bytes = 0;
  for (const auto* list :
       {&schema_fingerprints, &pattern_fingerprints, &schemas, &patterns, &boxes}) {
    for (const std::string& message : *list) bytes += std::ssize(message);
  }
  return bytes;
}

PackedJob Gathered::Unpack() && {
  PackedJob job{NumberFingerprints(schema_fingerprints), NumberFingerprints(pattern_fingerprints),
                std::move(boxes)};
  job.schemas.messages = std::move(schemas);
  job.patterns.messages = std::move(patterns);
  return job;
}

Gathered Gather(const SimulatedJob& job) {
  Gathered gathered;
  std::map<int, std::string> schema_fingerprints;
  std::set<std::string> known_patterns;
  for (int rank = 0; rank < job.ranks; ++rank) {
    BoxPacker packer;
    job.add_boxes(rank, packer);
    PackedDescription packed = Pack(packer, {});
    const auto [schema, is_new_stage] = schema_fingerprints.try_emplace(job.stage_of(rank));
    if (is_new_stage) {
      // The first rank of each stage is packed from a real StateDict, which also checks the short
      // cut that the other ranks take.
      const PackedDescription whole = Pack(StateOf(job, rank), rank, job.ranks);
      if (whole.pattern != packed.pattern || whole.boxes != packed.boxes) {
        throw std::logic_error("a simulated rank differs from a real one");
      }
      schema->second = FingerprintOf(whole.schema);
      gathered.schemas.push_back(whole.schema);
    }
    gathered.schema_fingerprints.push_back(schema->second);
    gathered.pattern_fingerprints.push_back(FingerprintOf(packed.pattern));
    if (known_patterns.insert(gathered.pattern_fingerprints.back()).second) {
      gathered.patterns.push_back(std::move(packed.pattern));
    }
    gathered.boxes.push_back(std::move(packed.boxes));
  }
  return gathered;
}

}  // namespace shardkeep::bench
