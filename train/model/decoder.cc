#include "train/model/decoder.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/text.h"
#include "convert/layout/placement.h"
#include "train/model/layers.h"

namespace shardkeep::train {
namespace {

class DecoderModel final : public Model {
 public:
  DecoderModel(const DecoderSpec& spec, const ModelOptions& options, Topology& topology,
               Device& device, Memory& memory)
      : workshop_(spec, options, topology, device, memory), chunks_(topology.sizes().vpp) {
    const int64_t stages = topology.sizes().pp;
    const int64_t parts = stages * std::ssize(chunks_);
    Parameter* embedding = nullptr;
    for (int64_t part = topology.rank(Axis::kPp); part < parts; part += stages) {
      const auto add = [&](std::unique_ptr<Layer> layer) {
        chunks_[part / stages].push_back({std::move(layer), workshop_.TakeDeclared()});
      };
      if (part == 0) {
        embedding = workshop_.Declare({spec.token_embedding});
        add(MakeEmbedding(workshop_, *embedding));
      }
      const Range blocks = LayersOfRun(std::ssize(spec.blocks), parts, part);
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        add(MakeAttention(workshop_, block));
        add(MakeFeedForward(workshop_, block));
      }
      if (part + 1 == parts) {
        add(MakeHead(workshop_, spec.head == spec.token_embedding ? embedding : nullptr));
      }
    }
  }

  std::vector<Parameter*> parameters() override {
    std::vector<Parameter*> all;
    for (const std::vector<Link>& chunk : chunks_) {
      for (const Link& link : chunk) all.insert(all.end(), link.own.begin(), link.own.end());
    }
    return all;
  }

  Batch DataStep(std::span<const Sample> samples, int64_t first_sample) override {
    Sample joined;
    std::vector<int32_t> positions;
    std::vector<int32_t> numbers;
    std::vector<int32_t> offsets = {0};
    int64_t max_length = 0;
    for (const Sample& sample : samples) {
      for (int32_t i = 0; i < std::ssize(sample.ids); ++i) {
        joined.ids.push_back(sample.ids[i]);
        joined.labels.push_back(sample.labels[i]);
        joined.mask.push_back(sample.mask.empty() ? 1 : sample.mask[i]);
        positions.push_back(i);
        numbers.push_back(static_cast<int32_t>(first_sample));
      }
      ++first_sample;
      offsets.push_back(static_cast<int32_t>(positions.size()));
      max_length = std::max(max_length, std::ssize(sample.ids));
    }
    const auto upload = [&](const std::vector<int32_t>& values) {
      return workshop_.memory.Upload(DType::kI32, values);
    };
    return {.ids = upload(joined.ids),
            .labels = upload(joined.labels),
            .positions = upload(positions),
            .samples = upload(numbers),
            .mask = std::ranges::count(joined.mask, 0) > 0 ? upload(joined.mask) : Buffer(),
            .offsets = upload(offsets),
            .max_length = max_length};
  }

  Buffer NewBoundary(const Batch& batch) override {
    return workshop_.Take(workshop_.tensor.Outside(batch.ids).size(), workshop_.spec.hidden);
  }

  Buffer Forward(int chunk, const Batch& batch, const Pass& pass, Buffer x,
                 std::unique_ptr<Tape>& tape) override {
    auto kept = std::make_unique<ChunkTape>();
    for (const Link& link : chunks_[chunk]) {
      Layer::Saved saved;
      x = link.layer->Forward(batch, pass, std::move(x), saved);
      if (pass.with_backward) kept->layers.push_back(std::move(saved));
    }
    tape = std::move(kept);
    return x;
  }

  void ReduceLoss(const Batch& batch, const Pass& pass, const Matrix& output,
                  const Matrix& totals) override {
    Collectives& ranks = workshop_.tensor.ranks();
    const int64_t first_id = ranks.rank() * output.columns;
    const LogitShard shard{
        output, first_id,
        std::clamp<int64_t>(workshop_.spec.limits.vocab_size - first_id, 0, output.columns),
        batch.labels};
    const Buffer statistics =
        workshop_.memory.Take(DType::kF32, ranks.size() * output.rows, kSoftmaxStatistics);
    const Matrix mine = statistics.Rows(ranks.rank() * output.rows, output.rows);
    workshop_.ops.SummarizeLogits(shard, mine);
    ranks.Await(ranks.AllGather(mine, statistics));
    workshop_.ops.CrossEntropy(shard, statistics, ranks.rank() == 0 ? totals : Matrix(),
                               pass.with_backward);
  }

  Buffer Backward(int chunk, const Batch& batch, const Pass& pass, Tape& tape, Buffer dy,
                  const OnDone& on_done) override {
    std::vector<Layer::Saved>& saved = static_cast<ChunkTape&>(tape).layers;
    for (size_t i = saved.size(); i-- > 0;) {
      const Link& link = chunks_[chunk][i];
      dy = link.layer->Backward(batch, pass, std::move(saved[i]), std::move(dy));
      for (const Parameter* parameter : link.own) on_done(*parameter);
    }
    return dy;
  }

  Sharding ShardOutput(Sharding whole) const override {
    const int last = static_cast<int>(whole.local_shape.size()) - 1;
    return workshop_.split.PartOfVocabulary(std::move(whole), last,
                                            workshop_.tensor.ranks().rank());
  }

 private:
  struct Link {
    std::unique_ptr<Layer> layer;
    std::vector<Parameter*> own;  // No earlier layer of this rank uses them.
  };

  struct ChunkTape final : Tape {
    std::vector<Layer::Saved> layers;
  };

  Workshop workshop_;
  std::vector<std::vector<Link>> chunks_;
};

class Decoder final : public Architecture {
 public:
  explicit Decoder(DecoderSpec spec) : spec_(std::move(spec)) {}

  const Inventory& inventory() const override { return spec_.inventory; }
  Limits limits() const override { return spec_.limits; }

  std::string NotDividedByRanks(int64_t tp) const override {
    // Known without the rules, which a search for the nearest tp should not ask a million times.
    if (spec_.heads % tp != 0) return "the " + Counted(spec_.heads, "head");
    return WeightSplit(spec_, tp).NotDivided();
  }

  std::string NotDividedByParts(int64_t parts) const override {
    const int64_t layers = std::ssize(spec_.blocks);
    return layers % parts == 0 ? "" : "the " + Counted(layers, "layer");
  }

  std::unique_ptr<Model> Build(const ModelOptions& options, Topology& topology, Device& device,
                               Memory& memory) const override {
    return std::make_unique<DecoderModel>(spec_, options, topology, device, memory);
  }

 private:
  DecoderSpec spec_;
};

}  // namespace

std::unique_ptr<Architecture> MakeDecoder(DecoderSpec spec) {
  return std::make_unique<Decoder>(std::move(spec));
}

}  // namespace shardkeep::train
