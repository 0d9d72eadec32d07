// The layers before and after a stack's blocks.
#include <algorithm>
#include <utility>

#include "train/model/layers.h"
#include "train/model/projection.h"

namespace shardkeep::train {
namespace {

void DropOutside(const Workshop& workshop, float rate, uint16_t site, const Call& call,
                 const Matrix& x) {
  const Dropout dropout = workshop.DropoutOutside(rate, site, call.tokens, call.pass);
  if (dropout.rate > 0) workshop.ops.DropAndAdd(x, {}, dropout, {}, x);
}

class Embedding final : public Layer {
 public:
  Embedding(Workshop& workshop, size_t stack)
      : workshop_(workshop),
        tokens_(*workshop.Declare({workshop.spec.token_embedding})),
        positions_(workshop.Declare({workshop.spec.stacks[stack].position_embedding})),
        first_id_(workshop.tensor.ranks().rank() * workshop.split.VocabularyPerRank()),
        site_(BlockPlace{stack}.NumberOf(Site::kEmbedding, workshop.spec)) {}

  Buffer Forward(const Call& call, Buffer, Saved&) const override {
    Ops& ops = workshop_.ops;
    Buffer term = workshop_.Take(call.tokens.extent, workshop_.spec.hidden);
    ops.Embed({call.tokens.ids, first_id_, tokens_.weight}, false, term);
    Buffer y = workshop_.tensor.Leave(std::move(term));
    if (positions_ != nullptr) {
      ops.Embed({workshop_.tensor.Outside(call.tokens.positions), 0, positions_->weight}, true, y);
    }
    ScaleAndDrop(call, y);
    return y;
  }

  Buffer Backward(const Call& call, Saved, Buffer dy) const override {
    Ops& ops = workshop_.ops;
    ScaleAndDrop(call, dy);
    if (positions_ != nullptr) {
      ops.EmbedBackward({workshop_.tensor.Outside(call.tokens.positions), 0, positions_->grad}, dy);
    }
    const Buffer all = workshop_.tensor.Enter(dy);
    const int64_t rows = tokens_.grad.rows;
    const int64_t padding = workshop_.spec.padding_id.value_or(-1) - first_id_;
    for (const Range part :
         {Range{0, std::min(padding, rows)}, Range{std::max<int64_t>(padding + 1, 0), rows}}) {
      if (part.empty()) continue;
      ops.EmbedBackward(
          {call.tokens.ids, first_id_ + part.begin, tokens_.grad.Rows(part.begin, part.size())},
          all);
    }
    return {};
  }

 private:
  void ScaleAndDrop(const Call& call, const Matrix& x) const {
    if (call.tokens.scales) workshop_.ops.Scale(x, 1, workshop_.tensor.Outside(call.tokens.scales));
    DropOutside(workshop_, workshop_.spec.dropout.embedding, site_, call, x);
  }

  const Workshop& workshop_;
  Parameter& tokens_;
  Parameter* positions_;
  int64_t first_id_;
  uint16_t site_;
};

class FinalNorm final : public Layer {
 public:
  FinalNorm(Workshop& workshop, size_t stack)
      : workshop_(workshop),
        norm_(workshop, workshop.spec.stacks[stack].final_norm),
        scale_(stack + 1 == workshop.spec.stacks.size() ? workshop.spec.output_scale : 1),
        site_(BlockPlace{stack}.NumberOf(Site::kFinalNorm, workshop.spec)) {}

  Buffer Forward(const Call& call, Buffer x, Saved& saved) const override {
    saved.input = std::move(x);
    Buffer y = norm_.Forward(saved.input, saved.statistics);
    ScaleAndDrop(call, y);
    return y;
  }

  Buffer Backward(const Call& call, Saved saved, Buffer dy) const override {
    ScaleAndDrop(call, dy);
    Buffer dx = workshop_.memory.ZerosLike(dy);
    norm_.Backward(saved.input, saved.statistics, dy, dx);
    return dx;
  }

 private:
  void ScaleAndDrop(const Call& call, const Matrix& x) const {
    if (scale_ != 1) workshop_.ops.Scale(x, scale_, {});
    DropOutside(workshop_, workshop_.spec.dropout.final_norm, site_, call, x);
  }

  const Workshop& workshop_;
  Norm norm_;
  float scale_;
  uint16_t site_;
};

// Every tensor-parallel rank has all of its weights.
class Transform final : public Layer {
 public:
  explicit Transform(Workshop& workshop)
      : workshop_(workshop),
        linear_{workshop.Declare({workshop.spec.transform.weight}),
                workshop.Declare({workshop.spec.transform.bias})},
        norm_(workshop, workshop.spec.transform_norm) {}

  Buffer Forward(const Call&, Buffer x, Saved& saved) const override {
    saved.projected = workshop_.memory.TakeLike(x);
    saved.inner = workshop_.memory.TakeLike(x);
    saved.input = std::move(x);
    linear_.Forward(workshop_.ops, saved.input, saved.projected);
    workshop_.ops.Activate(workshop_.spec.activation, saved.projected, saved.inner);
    return norm_.Forward(saved.inner, saved.statistics);
  }

  Buffer Backward(const Call&, Saved saved, Buffer dy) const override {
    Ops& ops = workshop_.ops;
    const Buffer dinner = workshop_.memory.ZerosLike(dy);
    norm_.Backward(saved.inner, saved.statistics, dy, dinner);
    ops.ActivateBackward(workshop_.spec.activation, saved.projected, dinner, saved.projected);
    linear_.AddParameterGrads(ops, saved.input, saved.projected);
    linear_.InputGrad(ops, saved.projected, false, dy);
    return dy;
  }

 private:
  const Workshop& workshop_;
  Linear linear_;
  Norm norm_;
};

class Head final : public Layer {
 public:
  // Its weight lies as an embedding does, whichever way the blocks' do.
  explicit Head(Workshop& workshop) : projection_(workshop, {&workshop.spec.head, 1}, false) {}

  Buffer Forward(const Call&, Buffer x, Saved& saved) const override {
    saved.input = std::move(x);
    return projection_.Forward(saved.input);
  }

  Buffer Backward(const Call&, Saved saved, Buffer dy) const override {
    return projection_.Backward(saved.input, dy);
  }

 private:
  Projection projection_;
};

}  // namespace

std::unique_ptr<Layer> MakeEmbedding(Workshop& workshop, size_t stack) {
  return std::make_unique<Embedding>(workshop, stack);
}

std::unique_ptr<Layer> MakeFinalNorm(Workshop& workshop, size_t stack) {
  return std::make_unique<FinalNorm>(workshop, stack);
}

std::unique_ptr<Layer> MakeTransform(Workshop& workshop) {
  return std::make_unique<Transform>(workshop);
}

std::unique_ptr<Layer> MakeHead(Workshop& workshop) { return std::make_unique<Head>(workshop); }

}  // namespace shardkeep::train
