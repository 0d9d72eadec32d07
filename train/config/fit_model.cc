#include "train/config/fit_model.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/naming.h"
#include "train/strategy/fit.h"

namespace shardkeep::train {
namespace {

// Adding to a BF16 sum of n terms rounds away up to n / 256 of the new one.
constexpr int64_t kMostBf16Terms = 32;

int64_t NearestMultiple(int64_t value, int64_t unit) {
  return std::max(unit, RoundDown(value + (unit - 1) / 2, unit));
}

}  // namespace

int64_t FitLength(int64_t wanted, const Architecture& architecture, const std::string& origin) {
  const Architecture::Limits limits = architecture.limits();
  if (wanted > limits.max_length) {
    Fail(ErrorKind::kInvalidArgument, "{} is {}, but the model takes at most {}.", origin, wanted,
         Counted(limits.max_length, "token"));
  }
  return wanted > 0 ? wanted : std::min({limits.context, limits.max_length, int64_t{1024}});
}

StrategyOptions FitStrategy(const Config& config, const Architecture& architecture, int64_t seq_len,
                            int ranks) {
  const Parallelism sizes =
      FitLayout(ParseJobLayout(config.parallel.layout), config.parallel.sequence_parallel, ranks,
                architecture, config.origin + ": parallel.layout");
  const int64_t global_batch = config.train.global_batch;
  const int64_t micro_batch = config.train.micro_batch;
  if (const int64_t turn = micro_batch * sizes.dp; global_batch % turn != 0) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: train.global_batch is {}, but must be a multiple of train.micro_batch ({}) times dp "
         "({}). The nearest is {}.",
         config.origin, global_batch, micro_batch, sizes.dp, NearestMultiple(global_batch, turn));
  }
  if (micro_batch * seq_len > std::numeric_limits<int32_t>::max()) {
    Fail(ErrorKind::kInvalidArgument, "{}: a micro-batch would have {}. Lower train.micro_batch.",
         config.origin, Counted(micro_batch * seq_len, "token"));
  }
  if (sizes.sequence_parallel && micro_batch * seq_len % sizes.tp != 0) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: sequence parallelism splits a micro-batch's {} over tp={}, which does not divide "
         "them. The nearest data.seq_len that fits is {}.",
         config.origin, Counted(micro_batch * seq_len, "token"), sizes.tp,
         NearestMultiple(seq_len, sizes.tp / std::gcd(micro_batch, int64_t{sizes.tp})));
  }
  const int64_t distributed = config.optimizer.distributed_size;
  if (distributed > 0 && sizes.dp % distributed != 0) {
    Fail(
        ErrorKind::kInvalidArgument,
        "{}: optimizer.distributed_size is {}, but must divide dp={}. The nearest that does is {}.",
        config.origin, distributed, sizes.dp,
        NearestThat(distributed, [&](int64_t size) { return sizes.dp % size == 0; }));
  }
  const int64_t micro_batches = global_batch / micro_batch / sizes.dp;
  return {.parallelism = sizes,
          .model = {config.model.dtype, seq_len, config.model.recompute},
          .buckets = {.dtype = config.model.dtype,
                      .all_fp32_grads =
                          config.optimizer.fp32_grads.value_or(micro_batches > kMostBf16Terms),
                      .bucket_bytes = config.optimizer.bucket_bytes,
                      .overlap = config.optimizer.overlap},
          .distributed_size = static_cast<int>(distributed)};
}

std::map<std::string, float> DecayByName(const Config& config, const Inventory& inventory) {
  std::map<std::string, float> decay;
  for (const DecayGroup& group : config.optimizer.groups) {
    for (const std::string& pattern : group.names) {
      bool has_match = false;
      for (const WeightInfo& weight : inventory.weights) {
        if (!MatchesGlob(pattern, weight.name)) continue;
        has_match = true;
        decay.emplace(weight.name, group.weight_decay);
      }
      if (has_match) continue;
      Fail(ErrorKind::kInvalidArgument,
           "{}: the pattern {} of optimizer.groups matches no weight. Their names are like {}.",
           config.origin, Quoted(pattern), Quoted(inventory.weights.front().name));
    }
  }
  for (const WeightInfo& weight : inventory.weights) {
    decay.emplace(weight.name, weight.shape.size() > 1 ? config.optimizer.weight_decay : 0);
  }
  return decay;
}

}  // namespace shardkeep::train
