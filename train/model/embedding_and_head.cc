// The layers before and after a stack's blocks: the embedding, the final norm and the head.
#include <algorithm>
#include <utility>

#include "train/model/layers.h"
#include "train/model/projection.h"

namespace shardkeep::train {
namespace {

void DropOutside(const LayerEnvironment& env, float rate, uint16_t site, const Call& call,
                 const Matrix& x) {
  const Dropout dropout = env.DropoutOutside(rate, site, call.tokens, call.pass);
  if (dropout.rate > 0) env.ops.DropAndAdd(x, {}, dropout, {}, x);
}

class Embedding final : public Layer {
 public:
  Embedding(LayerEnvironment& env, size_t stack)
      : env_(env),
        tokens_(*env.Declare({env.spec.token_embedding})),
        positions_(env.Declare({env.spec.stacks[stack].position_embedding})),
        first_id_(env.tensor.ranks().rank() * env.split.VocabularyPerRank()),
        site_(BlockPlace{stack}.NumberOf(Site::kEmbedding, env.spec)) {}

  Buffer Forward(const Call& call, Buffer, Saved&) const override {
    Ops& ops = env_.ops;
    Buffer term = env_.Take(call.tokens.extent, env_.spec.hidden);
    ops.Embed({call.tokens.ids, first_id_, tokens_.weight}, false, term);
    Buffer y = env_.tensor.Leave(std::move(term));
    if (positions_ != nullptr) {
      ops.Embed({env_.tensor.Outside(call.tokens.positions), 0, positions_->weight}, true, y);
    }
    ScaleAndDrop(call, y);
    return y;
  }

  Buffer Backward(const Call& call, Saved, Buffer dy) const override {
    Ops& ops = env_.ops;
    ScaleAndDrop(call, dy);
    if (positions_ != nullptr) {
      ops.EmbedBackward({env_.tensor.Outside(call.tokens.positions), 0, positions_->grad}, dy);
    }
    const Buffer all = env_.tensor.Enter(dy);
    const int64_t rows = tokens_.grad.rows;
    const int64_t padding = env_.spec.padding_id.value_or(-1) - first_id_;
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
    if (call.tokens.scales) env_.ops.Scale(x, 1, env_.tensor.Outside(call.tokens.scales));
    DropOutside(env_, env_.spec.dropout.embedding, site_, call, x);
  }

  const LayerEnvironment& env_;
  Parameter& tokens_;
  Parameter* positions_;
  int64_t first_id_;
  uint16_t site_;
};

class FinalNorm final : public Layer {
 public:
  FinalNorm(LayerEnvironment& env, size_t stack)
      : env_(env),
        norm_(env, env.spec.stacks[stack].final_norm),
        scale_(stack + 1 == env.spec.stacks.size() ? env.spec.output_scale : 1),
        site_(BlockPlace{stack}.NumberOf(Site::kFinalNorm, env.spec)) {}

  Buffer Forward(const Call& call, Buffer x, Saved& saved) const override {
    saved.input = std::move(x);
    Buffer y = norm_.Forward(saved.input, saved.statistics);
    ScaleAndDrop(call, y);
    return y;
  }

  Buffer Backward(const Call& call, Saved saved, Buffer dy) const override {
    ScaleAndDrop(call, dy);
    Buffer dx = env_.memory.ZerosLike(dy);
    norm_.Backward(saved.input, saved.statistics, dy, dx);
    return dx;
  }

 private:
  void ScaleAndDrop(const Call& call, const Matrix& x) const {
    if (scale_ != 1) env_.ops.Scale(x, scale_, {});
    DropOutside(env_, env_.spec.dropout.final_norm, site_, call, x);
  }

  const LayerEnvironment& env_;
  Norm norm_;
  float scale_;
  uint16_t site_;
};

// The linear map, activation and norm that ESM-2 has before its head. Every tensor-parallel rank
// has all of its weights.
class Transform final : public Layer {
 public:
  explicit Transform(LayerEnvironment& env)
      : env_(env),
        linear_{env.Declare({env.spec.transform.weight}), env.Declare({env.spec.transform.bias})},
        norm_(env, env.spec.transform_norm) {}

  Buffer Forward(const Call&, Buffer x, Saved& saved) const override {
    saved.projected = env_.memory.TakeLike(x);
    saved.inner = env_.memory.TakeLike(x);
    saved.input = std::move(x);
    linear_.Forward(env_.ops, saved.input, saved.projected);
    env_.ops.Activate(env_.spec.activation, saved.projected, saved.inner);
    return norm_.Forward(saved.inner, saved.statistics);
  }

  Buffer Backward(const Call&, Saved saved, Buffer dy) const override {
    Ops& ops = env_.ops;
    const Buffer dinner = env_.memory.ZerosLike(dy);
    norm_.Backward(saved.inner, saved.statistics, dy, dinner);
    ops.ActivateBackward(env_.spec.activation, saved.projected, dinner, saved.projected);
    linear_.AddParameterGrads(ops, saved.input, saved.projected);
    linear_.InputGrad(ops, saved.projected, false, dy);
    return dy;
  }

 private:
  const LayerEnvironment& env_;
  Linear linear_;
  Norm norm_;
};

class Head final : public Layer {
 public:
  // The head's weight is [vocabulary, hidden] like an embedding, whatever the layout of the blocks'
  // weights.
  explicit Head(LayerEnvironment& env) : projection_(env, {&env.spec.head, 1}, false) {}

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

std::unique_ptr<Layer> MakeEmbedding(LayerEnvironment& env, size_t stack) {
  return std::make_unique<Embedding>(env, stack);
}

std::unique_ptr<Layer> MakeFinalNorm(LayerEnvironment& env, size_t stack) {
  return std::make_unique<FinalNorm>(env, stack);
}

std::unique_ptr<Layer> MakeTransform(LayerEnvironment& env) {
  return std::make_unique<Transform>(env);
}

std::unique_ptr<Layer> MakeHead(LayerEnvironment& env) { return std::make_unique<Head>(env); }

}  // namespace shardkeep::train
