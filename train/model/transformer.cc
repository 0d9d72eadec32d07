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
      : workshop_(spec, options, topology, device, memory),
        uploader_(spec, topology, memory),
        source_uploader_(spec, topology, memory) {
    const Parallelism& sizes = topology.sizes();
    const std::vector<std::vector<Stretch>> parts =
        CutIntoParts(spec, int64_t{sizes.pp} * sizes.vpp);
    for (size_t part = topology.rank(Axis::kPp); part < parts.size(); part += sizes.pp) {
      std::vector<Link>& chunk = chunks_.emplace_back();
      for (const Stretch& stretch : parts[part]) AddLayers(stretch, chunk);
    }
  }

  std::vector<Parameter*> parameters() override {
    std::vector<Parameter*> all;
    for (const std::vector<Link>& chunk : chunks_) {
      for (const Link& link : chunk) all.insert(all.end(), link.own.begin(), link.own.end());
    }
    return all;
  }

  std::vector<std::unique_ptr<Batch>> DataStep(std::span<const MicroBatch> micro_batches) override {
    for (const MicroBatch& micro_batch : micro_batches) {
      uploader_.MakeRoomFor(micro_batch.tokens);
      source_uploader_.MakeRoomFor(micro_batch.source);
    }
    std::vector<std::unique_ptr<Batch>> batches;
    for (const auto& [first_sample, tokens, source] : micro_batches) {
      auto batch = std::make_unique<Uploaded>();
      batch->tokens = uploader_.Upload(tokens, first_sample);
      if (workshop_.spec.stacks.size() > 1)
        batch->source = source_uploader_.Upload(source, first_sample);
      batches.push_back(std::move(batch));
    }
    return batches;
  }

  // Between a decoder's chunks pass its activations and then the encoder's output, or their
  // gradients. The former have no rows before the decoder's embedding.
  Buffer NewInput(const Unit& unit, const Batch& batch) override {
    const auto& uploaded = static_cast<const Uploaded&>(batch);
    const Link& link = unit.backward ? chunks_[unit.chunk].back() : chunks_[unit.chunk].front();
    const bool has_own = unit.backward || !link.embeds;
    const Extent rows = (has_own ? uploaded.Of(link).extent : Extent()) +
                        (link.side == Side::kDecoder ? uploaded.source.extent : Extent());
    return workshop_.Take(workshop_.tensor.Outside(rows), workshop_.spec.hidden);
  }

  Buffer Forward(int chunk, const Batch& batch, const Pass& pass, Buffer x,
                 std::unique_ptr<Tape>& tape) override {
    const auto& uploaded = static_cast<const Uploaded&>(batch);
    const std::vector<Link>& links = chunks_[chunk];
    auto kept = std::make_unique<ChunkTape>();
    const Buffer no_grad;
    if (links.front().takes_joined()) kept->encoded = SplitOff(uploaded.source, x);
    for (const Link& link : links) {
      if (link.side == Side::kDecoder && link.embeds) kept->encoded = std::exchange(x, {});
      Layer::Saved saved;
      x = link.layer->Forward({pass, uploaded.Of(link), uploaded.source, kept->encoded, no_grad},
                              std::move(x), saved);
      if (pass.with_backward) kept->layers.push_back(std::move(saved));
    }
    if (links.back().gives_joined()) x = Joined(x, kept->encoded);
    if (pass.with_backward) tape = std::move(kept);
    return x;
  }

  void ReduceLoss(const Batch& batch, const Pass& pass, const Buffer& output,
                  const Matrix& totals) override {
    Collectives& ranks = workshop_.tensor.ranks();
    const int64_t first_id = ranks.rank() * output.columns;
    const LogitShard shard{
        output, first_id,
        std::clamp<int64_t>(workshop_.spec.limits.vocab_size - first_id, 0, output.columns),
        static_cast<const Uploaded&>(batch).tokens.labels};
    const Buffer statistics =
        workshop_.memory.Take(DType::kF32, output.extent() * ranks.size(), kSoftmaxStatistics);
    const Matrix mine = statistics.Rows(ranks.rank() * output.rows, output.rows);
    workshop_.ops.SummarizeLogits(shard, mine);
    ranks.Await(ranks.AllGather(mine, statistics));
    workshop_.ops.CrossEntropy(shard, statistics, ranks.rank() == 0 ? totals : Matrix(),
                               pass.with_backward);
  }

  Buffer Backward(int chunk, const Batch& batch, const Pass& pass, Tape& tape, Buffer dy,
                  const OnDone& on_done) override {
    const auto& uploaded = static_cast<const Uploaded&>(batch);
    const std::vector<Link>& links = chunks_[chunk];
    auto& kept = static_cast<ChunkTape&>(tape);
    Buffer encoded_grad;
    if (kept.encoded) {
      encoded_grad = links.back().gives_joined() ? SplitOff(uploaded.source, dy)
                                                 : workshop_.memory.ZerosLike(kept.encoded);
    }
    for (size_t i = links.size(); i-- > 0;) {
      const Link& link = links[i];
      dy = link.layer->Backward(
          {pass, uploaded.Of(link), uploaded.source, kept.encoded, encoded_grad},
          std::move(kept.layers[i]), std::move(dy));
      if (link.side == Side::kDecoder && link.embeds) dy = std::exchange(encoded_grad, {});
      for (const Parameter* parameter : link.own) on_done(*parameter);
    }
    return links.front().takes_joined() ? Joined(dy, encoded_grad) : std::move(dy);
  }

  Sharding ShardOutput(Sharding whole) const override {
    const int last = static_cast<int>(whole.local_shape.size()) - 1;
    return workshop_.split.PartOfVocabulary(std::move(whole), last,
                                            workshop_.tensor.ranks().rank());
  }

 private:
  enum class Side : uint8_t { kOnlyStack, kEncoder, kDecoder };

  struct Link {
    std::unique_ptr<Layer> layer;
    std::vector<Parameter*> own;  // No earlier layer of this rank uses them.
    Side side = Side::kOnlyStack;
    bool embeds = false;
    bool is_head = false;

    // At the ends of a chunk: whether the encoder's output travels with the activations.
    bool takes_joined() const { return side == Side::kDecoder && !embeds; }
    bool gives_joined() const { return side == Side::kDecoder && !is_head; }
  };

  struct Uploaded final : Batch {
    Tokens tokens;
    Tokens source;

    const Tokens& Of(const Link& link) const {
      return link.side == Side::kEncoder ? source : tokens;
    }
  };

  struct ChunkTape final : Tape {
    std::vector<Layer::Saved> layers;
    Buffer encoded;
  };

  void AddLayers(const Stretch& stretch, std::vector<Link>& chunk) {
    const TransformerSpec& spec = workshop_.spec;
    const std::vector<BlockSpec>& blocks = spec.stacks[stretch.stack].blocks;
    Side side = stretch.stack == 0 ? Side::kEncoder : Side::kDecoder;
    if (spec.stacks.size() == 1) side = Side::kOnlyStack;
    const auto add = [&](std::unique_ptr<Layer> layer) -> Link& {
      return chunk.emplace_back(Link{std::move(layer), workshop_.TakeDeclared(), side});
    };
    if (stretch.blocks.begin == 0) add(MakeEmbedding(workshop_, stretch.stack)).embeds = true;
    for (int64_t block = stretch.blocks.begin; block < stretch.blocks.end; ++block) {
      const BlockPlace place = {stretch.stack, block};
      add(MakeAttention(workshop_, place));
      if (const auto& cross = blocks[block].cross_attention)
        add(MakeCrossAttention(workshop_, place, *cross));
      add(MakeFeedForward(workshop_, place));
    }
    if (stretch.blocks.end < std::ssize(blocks)) return;
    add(MakeFinalNorm(workshop_, stretch.stack));
    if (side == Side::kEncoder) return;
    if (!spec.transform.weight.empty()) add(MakeTransform(workshop_));
    add(MakeHead(workshop_)).is_head = true;
  }

  Buffer Joined(const Buffer& first, const Buffer& second) const {
    Buffer both = workshop_.Take(first.extent() + second.extent(), first.columns);
    workshop_.ops.Copy(first, both.Rows(0, first.rows));
    workshop_.ops.Copy(second, both.Rows(first.rows, second.rows));
    return both;
  }

  // Leaves the first of what Joined has made, and returns the second.
  Buffer SplitOff(const Tokens& source, Buffer& both) const {
    Buffer second = workshop_.Take(workshop_.tensor.Outside(source.extent), both.columns);
    Buffer first = workshop_.Take(both.extent() - second.extent(), both.columns);
    workshop_.ops.Copy(both.Rows(0, first.rows), first);
    workshop_.ops.Copy(both.Rows(first.rows, second.rows), second);
    both = std::move(first);
    return second;
  }

  Workshop workshop_;
  TokenUploader uploader_;
  TokenUploader source_uploader_;
  std::vector<std::vector<Link>> chunks_;
};

class Transformer final : public Architecture {
 public:
  explicit Transformer(TransformerSpec spec) : spec_(std::move(spec)) {}

  const Inventory& inventory() const override { return spec_.inventory; }
  Limits limits() const override { return spec_.limits; }
  Task task() const override { return spec_.task; }

  std::string NotDividedByRanks(int64_t tp) const override {
    // Known without the rules, which a search for the nearest tp should not ask a million times.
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
