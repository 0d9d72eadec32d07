#include "train/config/fit_model.h"

#include <algorithm>
#include <limits>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/naming.h"
#include "train/strategy/fit.h"

namespace shardkeep::train {
namespace {

// Gradients of more micro-batches than this are summed in FP32 by default. Adding to a BF16 sum of
// n terms rounds away up to n / 256 of the new term.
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

int64_t FitTask(const Config& config, const Task& task, int64_t seq_len) {
  const auto refuse = [&](bool is_wrong, std::string_view problem) {
    if (is_wrong) Fail(ErrorKind::kInvalidArgument, "{}: {}.", config.origin, problem);
  };
  const Config::Data& data = config.data;
  const bool packs = task.kind == Task::Kind::kMaskedResidues;
  refuse(data.token_budget > 0 && !packs, "data.token_budget is for proteins. Leave it out");
  refuse(data.mask_rate && task.kind == Task::Kind::kNextToken,
         "data.mask_rate is not for a model that predicts the next token. Leave it out");
  refuse(data.mean_span && task.kind != Task::Kind::kSourceToTarget,
         "data.mean_span is for an encoder and a decoder. Leave it out");
  refuse(data.token_budget > 0 && data.token_budget < seq_len,
         fmt::format("data.token_budget is {}, but must hold the longest sequence. Raise it to {}, "
                     "or lower data.seq_len",
                     data.token_budget, seq_len));
  return packs ? std::max(data.token_budget, seq_len) : 0;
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
  if (const int64_t tokens = micro_batch * std::max(seq_len, config.data.token_budget);
      tokens > std::numeric_limits<int32_t>::max()) {
    Fail(ErrorKind::kInvalidArgument, "{}: a micro-batch would have {}. Lower train.micro_batch.",
         config.origin, Counted(tokens, "token"));
  }
  const int64_t distributed = config.optimizer.distributed_size;
  if (const int replicas = sizes.dp * sizes.cp; distributed > 0 && replicas % distributed != 0) {
    Fail(
        ErrorKind::kInvalidArgument,
        "{}: optimizer.distributed_size is {}, but must divide {}={}. The nearest that does is {}.",
        config.origin, distributed, sizes.cp > 1 ? "dp x cp" : "dp", replicas,
        NearestThat(distributed, [&](int64_t size) { return replicas % size == 0; }));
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

std::map<std::string, float> DecayByName(const Config& config, const ModelSchema& schema) {
  std::map<std::string, float> decay;
  for (const DecayGroup& group : config.optimizer.groups) {
    for (const std::string& pattern : group.names) {
      bool has_match = false;
      for (const WeightInfo& weight : schema.weights) {
        if (!MatchesGlob(pattern, weight.name)) continue;
        has_match = true;
        decay.emplace(weight.name, group.weight_decay);
      }
      if (has_match) continue;
      Fail(ErrorKind::kInvalidArgument,
           "{}: the pattern {} of optimizer.groups matches no weight. Their names are like {}.",
           config.origin, Quoted(pattern), Quoted(schema.weights.front().name));
    }
  }
  for (const WeightInfo& weight : schema.weights) {
    decay.emplace(weight.name, weight.shape.size() > 1 ? config.optimizer.weight_decay : 0);
  }
  return decay;
}

}  // namespace shardkeep::train
