#include "train/loop/loader.h"

#include <algorithm>
#include <cmath>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "train/data/shuffle.h"
#include "train/loop/batching.h"

namespace shardkeep::train {
namespace {

constexpr const char* kConsumed = "consumed_samples";

}  // namespace

Loader::Loader(const Config& config, DatasetOptions options, const Context& context)
    : config_(config), context_(context), seq_len_(options.seq_len) {
  options.path = config.data.path;
  training_ = OpenDataset(options, context);
  if (!config.data.validation_path.empty()) {
    options.path = config.data.validation_path;
    validation_ = OpenDataset(options, context);
  } else if (config.data.validation_fraction > 0) {
    const int64_t all = training_->size();
    const int64_t kept = all - std::max<int64_t>(1, std::llround(config.data.validation_fraction *
                                                                 static_cast<double>(all)));
    if (kept < 1) {
      Fail(ErrorKind::kInvalidArgument,
           "{}: of its {}, data.validation_fraction leaves none to train on. Lower that, or give "
           "more data.",
           config.data.path, Counted(all, "sample"));
    }
    validation_ = Subset(training_, kept, all);
    training_ = Subset(training_, 0, kept);
  }
  if (const int64_t most = config.train.validation_samples; most > 0 && most < validation_size()) {
    validation_ = Subset(validation_, 0, most);
  }
}

std::vector<MicroBatch> Loader::Deal(Range samples, const Topology& topology,
                                     const std::function<Sample(int64_t)>& read) const {
  std::vector<MicroBatch> batches;
  context_.group().OnAll(
      [&] { batches = DealMicroBatches(samples, config_.train.micro_batch, topology, read); });
  return batches;
}

std::vector<MicroBatch> Loader::NextGlobalBatch(const Topology& topology) const {
  const Range samples{consumed_, consumed_ + config_.train.global_batch};
  return Deal(samples, topology, [&](int64_t number) {
    return training_->Get(config_.data.shuffle ? ShuffledIndex(config_.train.seed, size(), number)
                                               : number % size());
  });
}

std::vector<MicroBatch> Loader::ValidationBatch(Range samples, const Topology& topology) const {
  return Deal(samples, topology, [&](int64_t index) { return validation_->Get(index); });
}

Value Loader::State() const {
  return Value::Dict({{kConsumed, consumed_},
                      {"seed", config_.train.seed},
                      {"shuffle", config_.data.shuffle},
                      {"seq_len", seq_len_},
                      {"sample_count", size()},
                      {"data_fingerprint", Hex(training_->fingerprint())}});
}

void Loader::Restore(const Value& state) {
  consumed_ = state.at(kConsumed).AsInt();
  const Value now = State();
  for (const auto& [key, value] : now.entries()) {
    if (state.at(key) == value) continue;
    context_.Note(
        fmt::format("warning: the run's {} was {} and is now {}, so it will not see the samples "
                    "that it would have.",
                    key.AsString(), FormatValue(state.at(key)), FormatValue(value)));
  }
}

}  // namespace shardkeep::train
