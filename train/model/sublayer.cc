#include "train/model/sublayer.h"

#include <utility>

namespace shardkeep::train {

Sublayer::Sublayer(LayerEnvironment& env, const SublayerSpec& spec, std::span<const Affine> inputs,
                   uint16_t site)
    : env_(env),
      norm_(env, spec.norm),
      inputs_(env, inputs, env.spec.inputs_first),
      output_{.weight = env.Declare({spec.output.weight}), .inputs_first = env.spec.inputs_first},
      output_bias_(env.Declare({spec.output.bias})),
      site_(site) {}

Buffer Sublayer::Forward(const Call& call, Buffer x, Saved& saved) const {
  saved.input = std::move(x);
  ComputeInner(call, saved);
  Buffer term = env_.Take(saved.inner.extent(), output_.outputs());
  output_.Forward(env_.ops, saved.inner, term);
  Buffer y = env_.tensor.Leave(std::move(term));
  env_.ops.DropAndAdd(y, WeightOf(output_bias_), DropoutOf(call), saved.input, y);
  if (env_.options.recompute) saved = {.input = std::move(saved.input)};
  return y;
}

Buffer Sublayer::Backward(const Call& call, Saved saved, Buffer dy) const {
  Ops& ops = env_.ops;
  if (env_.options.recompute) ComputeInner(call, saved);
  const Dropout dropout = DropoutOf(call);
  const Buffer dropped = dropout.rate > 0 ? env_.memory.TakeLike(dy) : Buffer::Borrow(dy);
  if (dropout.rate > 0) ops.DropAndAdd(dy, {}, dropout, {}, dropped);
  if (output_bias_ != nullptr) ops.BiasBackward(dropped, output_bias_->grad);

  const Buffer dterm = env_.tensor.Enter(dropped);
  const Buffer dinner = env_.memory.TakeLike(saved.inner);
  output_.InputGrad(ops, dterm, false, dinner);
  output_.AddParameterGrads(ops, saved.inner, dterm);
  norm_.Backward(saved.input, saved.statistics,
                 inputs_.Backward(saved.normed, CoreBackward(call, saved, dinner)), dy);
  return dy;
}

void Sublayer::ComputeInner(const Call& call, Saved& saved) const {
  saved.normed = norm_.Forward(saved.input, saved.statistics);
  saved.projected = inputs_.Forward(saved.normed);
  saved.inner = env_.Take(saved.projected.extent(), inner_width());
  Core(call, saved);
}

Dropout Sublayer::DropoutOf(const Call& call) const {
  return env_.DropoutOutside(env_.spec.dropout.residual, site_, call.tokens, call.pass);
}

}  // namespace shardkeep::train
