#include "train/loop/session.h"

#include "ckpt/base/fail.h"
#include "ckpt/io/path.h"
#include "convert/hf/config.h"
#include "train/config/fit_model.h"
#include "train/loop/open_device.h"
#include "train/model/families.h"

namespace shardkeep::train {
namespace {

constexpr const char* kStepObject = "step";
constexpr const char* kLoaderObject = "loader";

}  // namespace

Session::Session(const Config& config, const Source* checkpoint, const Context& context)
    : context_(context),
      files_(checkpoint, {config.model.config, config.data.tokenizer, "model.config"}, context),
      architecture_(
          ReadArchitecture(files_.config(), files_.config_origin(), config.model.dropout, context)),
      seq_len_(FitLength(config.data.seq_len, *architecture_, config.origin + ": data.seq_len")),
      options_(FitStrategy(config, *architecture_, seq_len_, context.group().size())),
      decay_(DecayByName(config, architecture_->inventory())),
      device_(OpenDevice(config.train.device, context)),
      loader_(config,
              {.seq_len = seq_len_,
               .vocab_size = architecture_->limits().vocab_size,
               .tokenizer = files_.tokenizer(),
               .cache_directory = JoinPath(config.checkpoint.dir, "tokens")},
              context),
      strategy_(*architecture_, options_, *device_, context),
      optimizer_(
          strategy_.buckets(), config.optimizer.adam, config.precision().master,
          [&](const std::string& name) { return decay_.at(name); }, *device_, strategy_.memory()),
      file_objects_(files_.AsObjects(config.model.dtype)) {}

void Session::RequireResumable(const Source& step) const {
  if (!step.FindObject(kStepObject) || !step.FindObject(kLoaderObject) ||
      !step.FindObject(kAdamStepObject)) {
    Fail(
        ErrorKind::kInvalidArgument,
        "{}: another program saved this step, so it cannot be resumed. Give it as model.from, with "
        "a new checkpoint.dir.",
        step.path());
  }
  context_.group().OnRoot([&] {
    if (!ConfigsAreEquivalent(ReadConfigText(step).value_or(""), files_.config(), true)) {
      context_.Note(
          fmt::format("warning: {} differs from the configuration in {}, and replaces it.",
                      files_.config_origin(), step.path()));
    }
    return "";
  });
}

StateDict Session::Tensors(bool with_moments) const {
  StateDict state;
  strategy_.buckets().DescribeWeights(kWeightPrefix, state);
  optimizer_.DescribeMasters(state);
  if (with_moments) optimizer_.DescribeMoments(state);
  return state;
}

StateDict Session::Request(const Source& source, bool resumes) const {
  const bool has_moments = source.FindObject(kAdamStepObject).has_value();
  StateDict state = Tensors(has_moments);
  if (has_moments) state.SetObject(std::string(kAdamStepObject));
  if (resumes) {
    state.SetObject(kStepObject);
    state.SetObject(kLoaderObject);
  }
  return state;
}

void Session::Restore(const StateDict& loaded) {
  if (const std::string name(kAdamStepObject); loaded.objects().contains(name)) {
    optimizer_.SetStepCount(loaded.object(name).AsInt());
  }
  if (!loaded.objects().contains(kStepObject)) return;
  step_ = loaded.object(kStepObject).AsInt();
  loader_.Restore(loaded.object(kLoaderObject));
}

StateDict Session::State() const {
  StateDict state = Tensors(true);
  state.SetObject(std::string(kAdamStepObject), optimizer_.ReadStepCount());
  state.SetObject(kStepObject, step_);
  state.SetObject(kLoaderObject, loader_.State());
  for (const auto& [name, bytes] : file_objects_) state.SetObject(name, bytes);
  return state;
}

}  // namespace shardkeep::train
