// A transformer's first and last layers, which are split over the vocabulary.
#include <algorithm>
#include <utility>

#include "train/model/layers.h"

namespace shardkeep::train {
namespace {

constexpr uint16_t kEmbeddingSite = 0;

class Embedding final : public Layer {
 public:
  Embedding(Workshop& workshop, Parameter& table)
      : workshop_(workshop),
        tokens_(table),
        positions_(workshop.Declare({workshop.spec.position_embedding})),
        first_id_(workshop.tensor.ranks().rank() * workshop.split.VocabularyPerRank()) {}

  Buffer Forward(const Batch& batch, const Pass& pass, Buffer, Saved&) const override {
    Ops& ops = workshop_.ops;
    Buffer term = workshop_.Take(batch.ids.size(), workshop_.spec.hidden);
    ops.Embed({batch.ids, first_id_, tokens_.weight}, false, term);
    Buffer y = workshop_.tensor.Leave(std::move(term));
    if (positions_ != nullptr) {
      ops.Embed({workshop_.tensor.Outside(batch.positions), 0, positions_->weight}, true, y);
    }
    Drop(batch, pass, y);
    return y;
  }

  Buffer Backward(const Batch& batch, const Pass& pass, Saved, Buffer dy) const override {
    Ops& ops = workshop_.ops;
    Drop(batch, pass, dy);
    if (positions_ != nullptr) {
      ops.EmbedBackward({workshop_.tensor.Outside(batch.positions), 0, positions_->grad}, dy);
    }
    const Buffer all = workshop_.tensor.Enter(dy);
    const int64_t rows = tokens_.grad.rows;
    const int64_t padding = workshop_.spec.padding_id.value_or(-1) - first_id_;
    for (const Range part :
         {Range{0, std::min(padding, rows)}, Range{std::max<int64_t>(padding + 1, 0), rows}}) {
      if (part.empty()) continue;
      ops.EmbedBackward(
          {batch.ids, first_id_ + part.begin, tokens_.grad.Rows(part.begin, part.size())}, all);
    }
    return {};
  }

 private:
  void Drop(const Batch& batch, const Pass& pass, const Matrix& x) const {
    const Dropout dropout =
        workshop_.DropoutOutside(workshop_.spec.dropout.embedding, kEmbeddingSite, batch, pass);
    if (dropout.rate > 0) workshop_.ops.DropAndAdd(x, {}, dropout, {}, x);
  }

  const Workshop& workshop_;
  Parameter& tokens_;
  Parameter* positions_;
  int64_t first_id_;
};

class Head final : public Layer {
 public:
  Head(Workshop& workshop, Parameter* tied)
      : workshop_(workshop),
        projection_(workshop, workshop.spec.final_norm, workshop.spec.head, tied) {}

  Buffer Forward(const Batch&, const Pass&, Buffer x, Saved& saved) const override {
    saved.input = std::move(x);
    return projection_.Forward(saved.input, saved.projection);
  }

  Buffer Backward(const Batch&, const Pass&, Saved saved, Buffer dy) const override {
    const Matrix& x = saved.input;
    Buffer dx = workshop_.memory.Zeros(x.dtype, x.rows, x.columns);
    projection_.Backward(x, saved.projection, dy, dx);
    return dx;
  }

 private:
  const Workshop& workshop_;
  NormedProjection projection_;
};

}  // namespace

std::unique_ptr<Layer> MakeEmbedding(Workshop& workshop, Parameter& table) {
  return std::make_unique<Embedding>(workshop, table);
}

std::unique_ptr<Layer> MakeHead(Workshop& workshop, Parameter* tied) {
  return std::make_unique<Head>(workshop, tied);
}

}  // namespace shardkeep::train
