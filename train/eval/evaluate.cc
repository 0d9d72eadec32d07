#include "train/eval/evaluate.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "ckpt/base/fail.h"
#include "ckpt/load.h"
#include "convert/open_source.h"
#include "train/config/fit_model.h"
#include "train/eval/inputs.h"
#include "train/eval/results.h"
#include "train/loop/batching.h"
#include "train/loop/model_files.h"
#include "train/loop/open_device.h"
#include "train/model/families.h"
#include "train/state/starting_point.h"
#include "train/strategy/fit.h"

namespace shardkeep::train {
namespace {

std::vector<Sample> ReadSamples(const EvalOptions& options, const ModelFiles& files,
                                const Architecture& architecture, const Context& context) {
  std::vector<Sample> samples;
  if (!options.batch.empty()) {
    const SourcePtr file = OpenSource(options.batch, context);
    context.group().OnAll([&] { samples = ReadBatch(*file, architecture.limits()); });
    return samples;
  }
  const int64_t seq_len = FitLength(options.seq_len, architecture, "--seq-len");
  const std::optional<TokenizerFile> tokenizer = files.tokenizer();
  if (!tokenizer) {
    Fail(ErrorKind::kNotFound,
         "{}: no tokenizer.json came with this checkpoint. Give one with --tokenizer.",
         options.path);
  }
  context.group().OnAll([&] {
    samples = CutIntoWindows(TokenizeFile(options.text, *tokenizer, context), seq_len,
                             architecture.limits(), options.text);
  });
  return samples;
}

// What comes after a token makes no difference to it.
Sample PaddedTo(Sample sample, int64_t length) {
  sample.ids.resize(length);
  sample.labels.resize(length, kNoLabel);
  if (!sample.mask.empty()) sample.mask.resize(length);
  return sample;
}

std::vector<int64_t> Joined(const std::vector<Sample>& samples,
                            std::vector<int32_t> Sample::* member) {
  std::vector<int64_t> all;
  for (const Sample& sample : samples) {
    all.insert(all.end(), (sample.*member).begin(), (sample.*member).end());
  }
  return all;
}

// The context's progress callback is how a process that is alone gets to cancel.
class Cancellation final : public Callback {
 public:
  explicit Cancellation(const Context& context) : context_(context) {}

  void OnMicroBatchStart(const Unit&) override {
    if (context_.progress && context_.communicator == nullptr) context_.progress(0, 0);
  }

 private:
  const Context& context_;
};

}  // namespace

EvalReport Evaluate(const EvalOptions& options, const Context& context) {
  const Layout layout = ParseJobLayout(options.layout);
  if (!options.out.empty()) RequireRoomForResults(options.out, options.batch, context);
  const SourcePtr source = OpenModel(options.path, options.config, context);
  const ModelFiles files(source.get(), {options.config, options.tokenizer, "--config"}, context);
  const std::unique_ptr<Architecture> architecture =
      ReadArchitecture(files.config(), files.config_origin(), std::nullopt, context);
  const Parallelism sizes = FitLayout(layout, options.sequence_parallel, context.group().size(),
                                      *architecture, "--layout");
  const std::vector<Sample> samples = ReadSamples(options, files, *architecture, context);
  const Dims shape = {std::ssize(samples), std::ssize(samples[0].ids)};
  const int64_t length = RoundUp(shape[1], sizes.sequence_parallel ? sizes.tp : 1);

  const SourcePtr weights = InPrecision(
      AsTrainingState(source, architecture->inventory(), false, context), {options.dtype});
  const std::unique_ptr<Device> device = OpenDevice(options.device, false, context);
  Strategy strategy(
      *architecture,
      {.parallelism = sizes,
       .model = {options.dtype, length},
       .buckets = {.dtype = options.dtype, .with_grads = options.grads, .all_fp32_grads = true}},
      *device, context);
  StateDict state;
  strategy.buckets().DescribeWeights(kWeightPrefix, state);
  Load(state, *weights, context);

  const std::vector<MicroBatch> micro_batches =
      DealMicroBatches({0, shape[0]}, 1, strategy.topology(),
                       [&](int64_t i) { return PaddedTo(samples[i], length); });
  Results results({shape[0], shape[1], architecture->limits().vocab_size}, micro_batches, strategy,
                  *device);
  if (!options.out.empty()) strategy.AddCallback(results);
  Cancellation cancellation(context);
  strategy.AddCallback(cancellation);
  strategy.Begin({.with_backward = options.grads});
  strategy.Run(micro_batches);
  strategy.Finish();
  const Totals totals = strategy.ReadTotals();
  const EvalReport report{
      totals.labels > 0 ? totals.mean_loss() : std::numeric_limits<double>::quiet_NaN(),
      static_cast<int64_t>(totals.labels), device->description()};
  if (options.out.empty()) return report;

  results.AddLoss(report.loss);
  if (options.grads) results.AddGrads(std::max(totals.labels, 1.0));
  if (!options.text.empty()) {
    results.AddIntegers("input_ids", shape, Joined(samples, &Sample::ids));
    results.AddIntegers("attention_mask", shape, Joined(samples, &Sample::mask));
  }
  results.Write(options.out, context);
  return report;
}

}  // namespace shardkeep::train
