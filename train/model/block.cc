// The two halves of a transformer block.
#include <utility>

#include "train/model/layers.h"

namespace shardkeep::train {
namespace {

// Where a block draws dropout masks. The embedding's site is 0.
enum class Site : uint8_t { kProbabilities = 1, kAfterAttention = 2, kAfterFeedForward = 3 };

uint16_t SiteNumber(int64_t block, Site site) {
  return static_cast<uint16_t>(3 * block + static_cast<int64_t>(site));
}

// y = x + dropout(output(core(inputs(norm(x))))), as one tensor-parallel region.
class Sublayer : public Layer {
 public:
  Sublayer(Workshop& workshop, const SublayerSpec& spec, uint16_t site)
      : workshop_(workshop),
        inputs_(workshop, spec.norm, spec.inputs),
        output_{.weight = workshop.Declare({spec.output.weight}),
                .inputs_first = workshop.spec.inputs_first},
        output_bias_(workshop.Declare({spec.output.bias})),
        site_(site) {}

  Buffer Forward(const Batch& batch, const Pass& pass, Buffer x, Saved& saved) const final {
    saved.input = std::move(x);
    ComputeInner(batch, pass, saved);
    Buffer term = workshop_.Take(saved.inner.rows, output_.outputs());
    output_.Forward(workshop_.ops, saved.inner, term);
    Buffer y = workshop_.tensor.Leave(std::move(term));
    workshop_.ops.DropAndAdd(y, WeightOf(output_bias_), DropoutOf(batch, pass), saved.input, y);
    if (workshop_.options.recompute) saved = {.input = std::move(saved.input)};
    return y;
  }

  Buffer Backward(const Batch& batch, const Pass& pass, Saved saved, Buffer dy) const final {
    Ops& ops = workshop_.ops;
    if (workshop_.options.recompute) ComputeInner(batch, pass, saved);
    const Dropout dropout = DropoutOf(batch, pass);
    const Buffer dropped = dropout.rate > 0 ? workshop_.memory.TakeLike(dy) : Buffer::Borrow(dy);
    if (dropout.rate > 0) ops.DropAndAdd(dy, {}, dropout, {}, dropped);
    if (output_bias_ != nullptr) ops.BiasBackward(dropped, output_bias_->grad);

    const Buffer dterm = workshop_.tensor.Enter(dropped);
    const Buffer dinner = workshop_.memory.TakeLike(saved.inner);
    output_.InputGrad(ops, dterm, false, dinner);
    output_.AddParameterGrads(ops, saved.inner, dterm);
    inputs_.Backward(saved.input, saved.projection, CoreBackward(batch, pass, saved, dinner), dy);
    return dy;
  }

 protected:
  const Workshop& workshop() const { return workshop_; }
  int64_t inner_width() const { return output_.inputs(); }

 private:
  // From `saved.projected` to `saved.inner`.
  virtual void Core(const Batch& batch, const Pass& pass, Saved& saved) const = 0;
  // Returns the gradient of `saved.projected`.
  virtual Buffer CoreBackward(const Batch& batch, const Pass& pass, Saved& saved,
                              const Matrix& dinner) const = 0;

  void ComputeInner(const Batch& batch, const Pass& pass, Saved& saved) const {
    saved.projected = inputs_.Forward(saved.input, saved.projection);
    saved.inner = workshop_.Take(saved.projected.rows, inner_width());
    Core(batch, pass, saved);
  }

  Dropout DropoutOf(const Batch& batch, const Pass& pass) const {
    return workshop_.DropoutOutside(workshop_.spec.dropout.residual, site_, batch, pass);
  }

  const Workshop& workshop_;
  NormedProjection inputs_;
  Linear output_;
  Parameter* output_bias_;  // Added after the ranks' terms have been summed.
  uint16_t site_;
};

class SelfAttention final : public Sublayer {
 public:
  SelfAttention(Workshop& workshop, int64_t block)
      : Sublayer(workshop, workshop.spec.blocks[block].attention,
                 SiteNumber(block, Site::kAfterAttention)),
        block_(block) {}

 private:
  struct Parts {
    Matrix q;
    Matrix k;
    Matrix v;
  };

  void Core(const Batch& batch, const Pass& pass, Saved& saved) const override {
    Rotate(batch, saved.projected, false);
    saved.log_sums = workshop().memory.Take(DType::kF32, saved.inner.rows, heads());
    workshop().ops.Attend(AttentionOf(batch, pass, saved), saved.inner);
  }

  Buffer CoreBackward(const Batch& batch, const Pass& pass, Saved& saved,
                      const Matrix& dinner) const override {
    Buffer grad = workshop().memory.TakeLike(saved.projected);
    const auto [dq, dk, dv] = PartsOf(grad);
    workshop().ops.AttendBackward(AttentionOf(batch, pass, saved), saved.inner, dinner, dq, dk, dv);
    Rotate(batch, grad, true);
    return grad;
  }

  int64_t heads() const { return inner_width() / workshop().spec.head_size; }

  Parts PartsOf(const Matrix& qkv) const {
    const int64_t queries = inner_width();
    const int64_t keys = (qkv.columns - queries) / 2;
    return {qkv.Columns(0, queries), qkv.Columns(queries, keys), qkv.Columns(queries + keys, keys)};
  }

  void Rotate(const Batch& batch, const Matrix& qkv, bool back) const {
    if (!workshop().rotary_table) return;
    workshop().ops.Rotate(qkv.Columns(0, qkv.columns - PartsOf(qkv).v.columns), batch.positions,
                          workshop().rotary_table, back);
  }

  Attention AttentionOf(const Batch& batch, const Pass& pass, const Saved& saved) const {
    const DecoderSpec& spec = workshop().spec;
    const auto [q, k, v] = PartsOf(saved.projected);
    return {.q = q,
            .k = k,
            .v = v,
            .head_size = spec.head_size,
            .scale = spec.blocks[block_].attention_scale,
            .offsets = batch.offsets,
            .max_length = batch.max_length,
            .key_mask = batch.mask,
            .dropout = {pass.with_dropout ? spec.dropout.attention : 0, pass.dropout_key,
                        SiteNumber(block_, Site::kProbabilities), batch.samples, batch.positions},
            .first_head = workshop().tensor.ranks().rank() * heads(),
            .log_sums = saved.log_sums};
  }

  int64_t block_;
};

class FeedForward final : public Sublayer {
 public:
  FeedForward(Workshop& workshop, int64_t block)
      : Sublayer(workshop, workshop.spec.blocks[block].feed_forward,
                 SiteNumber(block, Site::kAfterFeedForward)) {}

 private:
  void Core(const Batch&, const Pass&, Saved& saved) const override {
    workshop().ops.Activate(workshop().spec.activation, saved.projected, saved.inner);
  }

  Buffer CoreBackward(const Batch&, const Pass&, Saved& saved,
                      const Matrix& dinner) const override {
    workshop().ops.ActivateBackward(workshop().spec.activation, saved.projected, dinner,
                                    saved.projected);
    return std::move(saved.projected);
  }
};

}  // namespace

std::unique_ptr<Layer> MakeAttention(Workshop& workshop, int64_t index) {
  return std::make_unique<SelfAttention>(workshop, index);
}

std::unique_ptr<Layer> MakeFeedForward(Workshop& workshop, int64_t index) {
  return std::make_unique<FeedForward>(workshop, index);
}

}  // namespace shardkeep::train
