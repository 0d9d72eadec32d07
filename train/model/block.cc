// The sublayers of a transformer block: self-attention, cross-attention and the feed-forward
// network.
#include <optional>
#include <utility>

#include "train/model/relative_bias.h"
#include "train/model/sublayer.h"

namespace shardkeep::train {
namespace {

const BlockSpec& SpecAt(const LayerEnvironment& env, BlockPlace place) {
  return env.spec.stacks[place.stack].blocks[place.block];
}

// Returns the dropout for activations inside a tensor-parallel region, where a rank has all tokens.
Dropout DropoutInside(float rate, uint16_t site, const Call& call) {
  return {call.pass.with_dropout ? rate : 0, call.pass.dropout_key, site, call.tokens.samples,
          call.tokens.positions};
}

// The base class with what self-attention and cross-attention have in common.
class AttentionLayer : public Sublayer {
 protected:
  // The queries in `q`, and the keys beside the values in `kv`, or else the gradients of these.
  struct Parts {
    Matrix q;
    Matrix kv;
  };

  AttentionLayer(LayerEnvironment& env, BlockPlace place, const SublayerSpec& spec,
                 std::span<const Affine> inputs, Site probabilities, Site after)
      : Sublayer(env, spec, inputs, place.NumberOf(after, env.spec)),
        scale_(SpecAt(env, place).attention_scale),
        site_(place.NumberOf(probabilities, env.spec)) {}

  // Computes attention over `x` into `saved.inner`. `how` gives only `causal` and the bias. `keys`
  // are the tokens that `x.kv` was computed from.
  void Attend(const Attention& how, const Call& call, const Tokens& keys, Parts x,
              Saved& saved) const {
    saved.log_sums = env().memory.Take(DType::kF32, saved.inner.extent(), heads());
    const Buffer kv = env().context.Gather(keys, x.kv);
    env().ops.Attend(Completed(how, call, keys, {x.q, kv}, saved), saved.inner);
  }

  void AttendBackward(const Attention& how, const Call& call, const Tokens& keys, Parts x,
                      const Saved& saved, const Matrix& dinner, Parts dx) const {
    const ContextParallel& context = env().context;
    Buffer kv = context.Gather(keys, x.kv);
    const Buffer dkv = context.NewGrad(keys, dx.kv);
    env().ops.AttendBackward(Completed(how, call, keys, {x.q, kv}, saved), saved.inner, dinner,
                             dx.q, HalfOf(dkv, 0), HalfOf(dkv, 1));
    kv = {};  // Freeing `kv` lets Scatter reuse its memory.
    context.Scatter(keys, dkv, dx.kv);
  }

 private:
  static Matrix HalfOf(const Matrix& x, int half) {
    return x.Columns(half * x.columns / 2, x.columns / 2);
  }

  int64_t heads() const { return inner_width() / env().spec.head_size; }

  Attention Completed(const Attention& how, const Call& call, const Tokens& keys, Parts x,
                      const Saved& saved) const {
    const LayerEnvironment& shared = env();
    return {
        .q = x.q,
        .k = HalfOf(x.kv, 0),
        .v = HalfOf(x.kv, 1),
        .head_size = shared.spec.head_size,
        .scale = scale_,
        .causal = how.causal,
        .offsets = call.tokens.offsets,
        .max_length = call.tokens.max_length,
        .key_offsets = keys.key_offsets,
        .max_key_length = keys.max_keys,
        .positions = shared.context.splits_sequences() ? Matrix(call.tokens.positions) : Matrix(),
        .bias = how.bias,
        .bias_grad = how.bias_grad,
        .key_mask = keys.key_mask,
        .dropout = DropoutInside(shared.spec.dropout.attention, site_, call),
        .first_head = shared.tensor.ranks().rank() * heads(),
        .log_sums = saved.log_sums};
  }

  float scale_;
  uint16_t site_;
};

class SelfAttention final : public AttentionLayer {
 public:
  SelfAttention(LayerEnvironment& env, BlockPlace place, const SublayerSpec& spec)
      : AttentionLayer(env, place, spec, spec.inputs, Site::kProbabilities, Site::kAfterAttention),
        causal_(env.spec.stacks[place.stack].causal) {
    const StackSpec& stack = env.spec.stacks[place.stack];
    if (!stack.relative_table.empty()) bias_.emplace(env, stack);
  }

 private:
  void Core(const Call& call, Saved& saved) const override {
    Rotate(call, saved.projected, false);
    const Buffer bias = bias_ ? bias_->Forward() : Buffer();
    Attend({.causal = causal_, .bias = bias}, call, call.tokens, PartsOf(saved.projected), saved);
  }

  Buffer CoreBackward(const Call& call, Saved& saved, const Matrix& dinner) const override {
    Buffer grad = env().memory.TakeLike(saved.projected);
    const Buffer bias = bias_ ? bias_->Forward() : Buffer();
    const Buffer bias_grad = bias_ ? env().memory.ZerosLike(bias) : Buffer();
    AttendBackward({.causal = causal_, .bias = bias, .bias_grad = bias_grad}, call, call.tokens,
                   PartsOf(saved.projected), saved, dinner, PartsOf(grad));
    if (bias_) bias_->Backward(bias_grad);
    Rotate(call, grad, true);
    return grad;
  }

  Parts PartsOf(const Matrix& qkv) const {
    return {qkv.Columns(0, inner_width()), qkv.Columns(inner_width(), qkv.columns - inner_width())};
  }

  void Rotate(const Call& call, const Matrix& qkv, bool back) const {
    if (!env().rotary_table) return;
    env().ops.Rotate(qkv.Columns(0, inner_width() + PartsOf(qkv).kv.columns / 2),
                     call.tokens.positions, env().rotary_table, back);
  }

  bool causal_;
  std::optional<RelativeBias> bias_;
};

class CrossAttention final : public AttentionLayer {
 public:
  CrossAttention(LayerEnvironment& env, BlockPlace place, const SublayerSpec& spec)
      : AttentionLayer(env, place, spec, std::span(spec.inputs).first(1), Site::kCrossProbabilities,
                       Site::kAfterCrossAttention),
        source_(env, std::span(spec.inputs).subspan(1), env.spec.inputs_first) {}

 private:
  void Core(const Call& call, Saved& saved) const override {
    saved.projected_source = source_.Forward(call.encoded);
    Attend({.causal = false}, call, call.source, {saved.projected, saved.projected_source}, saved);
  }

  Buffer CoreBackward(const Call& call, Saved& saved, const Matrix& dinner) const override {
    Buffer dq = env().memory.TakeLike(saved.projected);
    const Buffer dkv = env().memory.TakeLike(saved.projected_source);
    AttendBackward({.causal = false}, call, call.source, {saved.projected, saved.projected_source},
                   saved, dinner, {dq, dkv});
    env().ops.DropAndAdd(call.encoded_grad, {}, {}, source_.Backward(call.encoded, dkv),
                         call.encoded_grad);
    return dq;
  }

  Projection source_;
};

class FeedForward final : public Sublayer {
 public:
  FeedForward(LayerEnvironment& env, BlockPlace place, const SublayerSpec& spec)
      : Sublayer(env, spec, spec.inputs, place.NumberOf(Site::kAfterFeedForward, env.spec)),
        site_(place.NumberOf(Site::kActivation, env.spec)) {}

 private:
  void Core(const Call& call, Saved& saved) const override {
    env().ops.Activate(env().spec.activation, saved.projected, saved.inner);
    Drop(call, saved.inner);
  }

  Buffer CoreBackward(const Call& call, Saved& saved, const Matrix& dinner) const override {
    Drop(call, dinner);
    env().ops.ActivateBackward(env().spec.activation, saved.projected, dinner, saved.projected);
    return std::move(saved.projected);
  }

  void Drop(const Call& call, const Matrix& inner) const {
    Dropout dropout = DropoutInside(env().spec.dropout.activation, site_, call);
    dropout.first_column = env().tensor.ranks().rank() * inner.columns;
    if (dropout.rate > 0) env().ops.DropAndAdd(inner, {}, dropout, {}, inner);
  }

  uint16_t site_;
};

}  // namespace

// Blocks are counted through both stacks. Each has three numbers below 0x8000 for sites 1 to 3, and
// three above it for sites 5 to 7. Sites 0 and 4, which a stack has only once, take the number
// before those of its first block.
uint16_t BlockPlace::NumberOf(Site site, const TransformerSpec& spec) const {
  const int64_t earlier = stack > 0 ? std::ssize(spec.stacks.front().blocks) + 1 : 0;
  const auto kind = static_cast<int64_t>(site);
  return static_cast<uint16_t>(kind / 4 * 0x8000 + 3 * (earlier + block) + kind % 4);
}

std::unique_ptr<Layer> MakeAttention(LayerEnvironment& env, BlockPlace place) {
  return std::make_unique<SelfAttention>(env, place, SpecAt(env, place).attention);
}

std::unique_ptr<Layer> MakeCrossAttention(LayerEnvironment& env, BlockPlace place,
                                          const SublayerSpec& spec) {
  return std::make_unique<CrossAttention>(env, place, spec);
}

std::unique_ptr<Layer> MakeFeedForward(LayerEnvironment& env, BlockPlace place) {
  return std::make_unique<FeedForward>(env, place, SpecAt(env, place).feed_forward);
}

}  // namespace shardkeep::train
