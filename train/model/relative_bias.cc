#include "train/model/relative_bias.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace shardkeep::train {
namespace {

Buffer UploadChoices(const LayerEnvironment& env, bool causal) {
  const TransformerSpec& spec = env.spec;
  const int64_t reach = std::min(spec.relative_max_distance, env.options.max_length);
  const int64_t distances = 2 * reach + 1;
  std::vector<float> choices(spec.relative_buckets * distances);
  for (int64_t i = 0; i < distances; ++i) {
    choices[RelativeBucket(i - reach, causal, spec.relative_buckets, spec.relative_max_distance) *
                distances +
            i] = 1;
  }
  return env.memory.Upload(DType::kF32, choices, distances);
}

}  // namespace

int64_t RelativeBucket(int64_t distance, bool causal, int64_t buckets, int64_t max_distance) {
  if (!causal) buckets /= 2;
  const int64_t first = !causal && distance > 0 ? buckets : 0;
  distance = causal ? std::max<int64_t>(-distance, 0) : std::abs(distance);
  const int64_t exact = buckets / 2;
  if (distance < exact) return first + distance;
  // The bucket must be computed in FP32 and in this order, as transformers does. Otherwise a
  // distance on the border of two buckets might get the wrong one.
  const auto range =
      static_cast<float>(std::log(static_cast<double>(max_distance) / static_cast<double>(exact)));
  const float steps = std::log(static_cast<float>(distance) / static_cast<float>(exact)) / range *
                      static_cast<float>(buckets - exact);
  return first + std::min(exact + static_cast<int64_t>(steps), buckets - 1);
}

RelativeBias::RelativeBias(LayerEnvironment& env, const StackSpec& stack)
    : env_(env),
      table_(*env.Declare({stack.relative_table})),
      wide_choices_(UploadChoices(env, stack.causal)),
      choices_(env.Take(wide_choices_.extent(), wide_choices_.columns)) {
  env.ops.Copy(wide_choices_, choices_);
}

Buffer RelativeBias::Forward() const {
  Buffer bias = env_.memory.Take(DType::kF32, table_.weight.columns, choices_.columns);
  env_.ops.MatMul({.a = table_.weight, .b = choices_, .transpose_a = true}, bias);
  return bias;
}

// The product can be in F32 because the table is declared with an FP32 gradient.
void RelativeBias::Backward(const Matrix& bias_grad) const {
  env_.ops.MatMul({.a = wide_choices_, .b = bias_grad, .transpose_b = true, .accumulate = true},
                  table_.grad);
}

}  // namespace shardkeep::train
