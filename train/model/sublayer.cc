#include "train/model/sublayer.h"

#include <utility>

namespace shardkeep::train {

Sublayer::Sublayer(Workshop& workshop, const SublayerSpec& spec, std::span<const Affine> inputs,
                   uint16_t site)
    : workshop_(workshop),
      norm_(workshop, spec.norm),
      inputs_(workshop, inputs, workshop.spec.inputs_first),
      output_{.weight = workshop.Declare({spec.output.weight}),
              .inputs_first = workshop.spec.inputs_first},
      output_bias_(workshop.Declare({spec.output.bias})),
      site_(site) {}

Buffer Sublayer::Forward(const Call& call, Buffer x, Saved& saved) const {
  saved.input = std::move(x);
  ComputeInner(call, saved);
  Buffer term = workshop_.Take(saved.inner.extent(), output_.outputs());
  output_.Forward(workshop_.ops, saved.inner, term);
  Buffer y = workshop_.tensor.Leave(std::move(term));
  workshop_.ops.DropAndAdd(y, WeightOf(output_bias_), DropoutOf(call), saved.input, y);
  if (workshop_.options.recompute) saved = {.input = std::move(saved.input)};
  return y;
}

Buffer Sublayer::Backward(const Call& call, Saved saved, Buffer dy) const {
  Ops& ops = workshop_.ops;
  if (workshop_.options.recompute) ComputeInner(call, saved);
  const Dropout dropout = DropoutOf(call);
  const Buffer dropped = dropout.rate > 0 ? workshop_.memory.TakeLike(dy) : Buffer::Borrow(dy);
  if (dropout.rate > 0) ops.DropAndAdd(dy, {}, dropout, {}, dropped);
  if (output_bias_ != nullptr) ops.BiasBackward(dropped, output_bias_->grad);

  const Buffer dterm = workshop_.tensor.Enter(dropped);
  const Buffer dinner = workshop_.memory.TakeLike(saved.inner);
  output_.InputGrad(ops, dterm, false, dinner);
  output_.AddParameterGrads(ops, saved.inner, dterm);
  norm_.Backward(saved.input, saved.statistics,
                 inputs_.Backward(saved.normed, CoreBackward(call, saved, dinner)), dy);
  return dy;
}

void Sublayer::ComputeInner(const Call& call, Saved& saved) const {
  saved.normed = norm_.Forward(saved.input, saved.statistics);
  saved.projected = inputs_.Forward(saved.normed);
  saved.inner = workshop_.Take(saved.projected.extent(), inner_width());
  Core(call, saved);
}

Dropout Sublayer::DropoutOf(const Call& call) const {
  return workshop_.DropoutOutside(workshop_.spec.dropout.residual, site_, call.tokens, call.pass);
}

}  // namespace shardkeep::train
