#include "train/model/transformer.h"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "ckpt/base/text.h"
#include "train/model/layers.h"
#include "train/model/parts.h"

namespace shardkeep::train {
namespace {

class TransformerModel final : public Model {
 public:
  TransformerModel(const TransformerSpec& spec, const ModelOptions& options, Topology& topology,
                   Device& device, Memory& memory)
      : env_(spec, options, topology, device, memory),
        uploader_(spec, topology, memory),
        source_uploader_(spec, topology, memory) {
    const Parallelism& sizes = topology.sizes();
    const std::vector<std::vector<BlockRange>> parts =
        CutIntoParts(spec, int64_t{sizes.pp} * sizes.vpp);
    for (size_t part = topology.rank(Axis::kPp); part < parts.size(); part += sizes.pp) {
      std::vector<PlacedLayer>& chunk = chunks_.emplace_back();
      for (const BlockRange& range : parts[part]) AddLayers(range, chunk);
    }
  }

  std::vector<Parameter*> parameters() override {
    std::vector<Parameter*> all;
    for (const std::vector<PlacedLayer>& chunk : chunks_) {
      for (const PlacedLayer& placed : chunk)
        all.insert(all.end(), placed.own.begin(), placed.own.end());
    }
    return all;
  }

  std::vector<std::unique_ptr<Batch>> DataStep(std::span<const MicroBatch> micro_batches) override {
    for (const MicroBatch& micro_batch : micro_batches) {
      uploader_.ReserveFor(micro_batch.tokens);
      source_uploader_.ReserveFor(micro_batch.source);
    }
    std::vector<std::unique_ptr<Batch>> batches;
    for (const auto& [first_sample, tokens, source] : micro_batches) {
      auto batch = std::make_unique<Uploaded>();
      batch->tokens = uploader_.Upload(tokens, first_sample);
      if (env_.spec.stacks.size() > 1)
        batch->source = source_uploader_.Upload(source, first_sample);
      batches.push_back(std::move(batch));
    }
    return batches;
  }

  // A decoder's chunks pass on their activations followed by the encoder's output, or the gradients
  // of both. The chunk with the decoder's embedding gets no rows of activations.
  Buffer NewInput(const Unit& unit, const Batch& batch) override {
    const auto& uploaded = static_cast<const Uploaded&>(batch);
    const PlacedLayer& placed =
        unit.backward ? chunks_[unit.chunk].back() : chunks_[unit.chunk].front();
    const bool has_own = unit.backward || !placed.embeds;
    const Extent rows = (has_own ? uploaded.Of(placed).extent : Extent()) +
                        (placed.side == Side::kDecoder ? uploaded.source.extent : Extent());
    return env_.Take(env_.tensor.Outside(rows), env_.spec.hidden);
  }

  Buffer Forward(int chunk, const Batch& batch, const Pass& pass, Buffer x,
                 std::unique_ptr<Tape>& tape, const BeforeUse& before_use) override {
    const auto& uploaded = static_cast<const Uploaded&>(batch);
    const std::vector<PlacedLayer>& chunk_layers = chunks_[chunk];
    auto kept = std::make_unique<ChunkTape>();
    const Buffer no_grad;
    if (chunk_layers.front().takes_joined()) kept->encoded = SplitOff(uploaded.source, x);
    for (const PlacedLayer& placed : chunk_layers) {
      if (placed.side == Side::kDecoder && placed.embeds) kept->encoded = std::exchange(x, {});
      before_use(placed.own);
      Layer::Saved saved;
      x = placed.layer->Forward(
          {pass, uploaded.Of(placed), uploaded.source, kept->encoded, no_grad}, std::move(x),
          saved);
      if (pass.with_backward) kept->layers.push_back(std::move(saved));
    }
    if (chunk_layers.back().gives_joined()) x = Joined(x, kept->encoded);
    if (pass.with_backward) tape = std::move(kept);
    return x;
  }

  void ReduceLoss(const Batch& batch, const Pass& pass, const Buffer& output,
                  const Matrix& totals) override {
    Collectives& ranks = env_.tensor.ranks();
    const int64_t first_id = ranks.rank() * output.columns;
    const LogitShard shard{
        output, first_id,
        std::clamp<int64_t>(env_.spec.limits.vocab_size - first_id, 0, output.columns),
        static_cast<const Uploaded&>(batch).tokens.labels};
    const Buffer statistics =
        env_.memory.Take(DType::kF32, output.extent() * ranks.size(), kSoftmaxStatistics);
    const Matrix mine = statistics.Rows(ranks.rank() * output.rows, output.rows);
    env_.ops.SummarizeLogits(shard, mine);
    ranks.Await(ranks.AllGather(mine, statistics));
    env_.ops.CrossEntropy(shard, statistics, ranks.rank() == 0 ? totals : Matrix(),
                          pass.with_backward);
  }

  Buffer Backward(int chunk, const Batch& batch, const Pass& pass, Tape& tape, Buffer dy,
                  const OnDone& on_done) override {
    const auto& uploaded = static_cast<const Uploaded&>(batch);
    const std::vector<PlacedLayer>& chunk_layers = chunks_[chunk];
    auto& kept = static_cast<ChunkTape&>(tape);
    Buffer encoded_grad;
    if (kept.encoded) {
      encoded_grad = chunk_layers.back().gives_joined() ? SplitOff(uploaded.source, dy)
                                                        : env_.memory.ZerosLike(kept.encoded);
    }
    for (size_t i = chunk_layers.size(); i-- > 0;) {
      const PlacedLayer& placed = chunk_layers[i];
      dy = placed.layer->Backward(
          {pass, uploaded.Of(placed), uploaded.source, kept.encoded, encoded_grad},
          std::move(kept.layers[i]), std::move(dy));
      if (placed.side == Side::kDecoder && placed.embeds) dy = std::exchange(encoded_grad, {});
      for (const Parameter* parameter : placed.own) on_done(*parameter);
    }
    return chunk_layers.front().takes_joined() ? Joined(dy, encoded_grad) : std::move(dy);
  }

  Sharding ShardOutput(Sharding whole) const override {
    const int last = static_cast<int>(whole.local_shape.size()) - 1;
    return env_.split.PartOfVocabulary(std::move(whole), last, env_.tensor.ranks().rank());
  }

 private:
  enum class Side : uint8_t { kOnlyStack, kEncoder, kDecoder };

  struct PlacedLayer {
    std::unique_ptr<Layer> layer;
    // The parameters that this layer is the first on this rank to use.
    std::vector<Parameter*> own;
    Side side = Side::kOnlyStack;
    bool embeds = false;
    bool is_head = false;

    // These return whether the encoder's output is joined to the activations when this layer is the
    // first or the last of its chunk.
    bool takes_joined() const { return side == Side::kDecoder && !embeds; }
    bool gives_joined() const { return side == Side::kDecoder && !is_head; }
  };

  struct Uploaded final : Batch {
    Tokens tokens;
    Tokens source;

    const Tokens& Of(const PlacedLayer& placed) const {
      return placed.side == Side::kEncoder ? source : tokens;
    }
  };

  struct ChunkTape final : Tape {
    std::vector<Layer::Saved> layers;
    Buffer encoded;
  };

  void AddLayers(const BlockRange& range, std::vector<PlacedLayer>& chunk) {
    const TransformerSpec& spec = env_.spec;
    const std::vector<BlockSpec>& blocks = spec.stacks[range.stack].blocks;
    Side side = range.stack == 0 ? Side::kEncoder : Side::kDecoder;
    if (spec.stacks.size() == 1) side = Side::kOnlyStack;
    const auto add = [&](std::unique_ptr<Layer> layer) -> PlacedLayer& {
      return chunk.emplace_back(PlacedLayer{std::move(layer), env_.TakeDeclared(), side});
    };
    if (range.blocks.begin == 0) add(MakeEmbedding(env_, range.stack)).embeds = true;
    for (int64_t block = range.blocks.begin; block < range.blocks.end; ++block) {
      const BlockPlace place = {range.stack, block};
      add(MakeAttention(env_, place));
      if (const auto& cross = blocks[block].cross_attention)
        add(MakeCrossAttention(env_, place, *cross));
      add(MakeFeedForward(env_, place));
    }
    if (range.blocks.end < std::ssize(blocks)) return;
    add(MakeFinalNorm(env_, range.stack));
    if (side == Side::kEncoder) return;
    if (!spec.transform.weight.empty()) add(MakeTransform(env_));
    add(MakeHead(env_)).is_head = true;
  }

  Buffer Joined(const Buffer& first, const Buffer& second) const {
    Buffer both = env_.Take(first.extent() + second.extent(), first.columns);
    env_.ops.Copy(first, both.Rows(0, first.rows));
    env_.ops.Copy(second, both.Rows(first.rows, second.rows));
    return both;
  }

  // Undoes Joined. It leaves the first matrix in `both`, and returns the second, which has the rows
  // of `source`.
  Buffer SplitOff(const Tokens& source, Buffer& both) const {
    Buffer second = env_.Take(env_.tensor.Outside(source.extent), both.columns);
    Buffer first = env_.Take(both.extent() - second.extent(), both.columns);
    env_.ops.Copy(both.Rows(0, first.rows), first);
    env_.ops.Copy(both.Rows(first.rows, second.rows), second);
    both = std::move(first);
    return second;
  }

  LayerEnvironment env_;
  TokenUploader uploader_;
  TokenUploader source_uploader_;
  std::vector<std::vector<PlacedLayer>> chunks_;
};

class Transformer final : public Architecture {
 public:
  explicit Transformer(TransformerSpec spec) : spec_(std::move(spec)) {}

  const ModelSchema& schema() const override { return spec_.schema; }
  Limits limits() const override { return spec_.limits; }
  Task task() const override { return spec_.task; }

  std::string NotDividedByRanks(int64_t tp) const override {
    // The heads are checked first, since matching the rules is slow, and a search for the nearest
    // tp may try a million values.
    if (spec_.heads % tp != 0) return "the " + Counted(spec_.heads, "head");
    return WeightSplit(spec_, tp).NotDivided();
  }

  std::string NotDividedByParts(int64_t parts) const override {
    if (!CutIntoParts(spec_, parts).empty()) return "";
    const std::string last = Counted(std::ssize(spec_.stacks.back().blocks), "layer");
    if (spec_.stacks.size() == 1) return "the " + last;
    return fmt::format("the encoder's {} and the decoder's {}",
                       Counted(std::ssize(spec_.stacks.front().blocks), "layer"), last);
  }

  std::unique_ptr<Model> Build(const ModelOptions& options, Topology& topology, Device& device,
                               Memory& memory) const override {
    return std::make_unique<TransformerModel>(spec_, options, topology, device, memory);
  }

 private:
  TransformerSpec spec_;
};

}  // namespace

std::unique_ptr<Architecture> MakeTransformer(TransformerSpec spec) {
  return std::make_unique<Transformer>(std::move(spec));
}

}  // namespace shardkeep::train
