#include "convert/formats/deepspeed/training_state.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/cast.h"
#include "ckpt/stream/stream.h"
#include "convert/formats/deepspeed/small_state.h"
#include "convert/model/model_view.h"

namespace shardkeep::deepspeed {
namespace {

class TrainingStateFinder {
 public:
  TrainingStateFinder(const Source& source, const Context& context)
      : source_(source), context_(context), view_(source) {}

  TrainingState Run() && {
    NameEvidence evidence;
    // A file of weights alone that was made from DeepSpeed's checkpoint still has its names.
    if (HasMetadata(kVersionKey) && !source_.FindObject(kConfigObject))
      evidence.is_training_state = true;
    weights_ = view_.Weights(evidence);
    if (weights_.tensors.empty())
      Fail(ErrorKind::kInvalidArgument, "{}: there are no model weights to export.",
           source_.path());
    optimizer_ = view_.Optimizer(weights_, context_);
    RefuseUnpairedMoments();
    AddWeights();
    AddOthers();
    AddGroups();
    AddSettings();
    for (const auto& [name, entries] : optimizer_.parameters) AddOptimized(name, entries);
    FillSteps();
    RequirePlaceForAll();
    return std::move(state_);
  }

 private:
  bool HasMetadata(std::string_view key) const {
    return source_.contents().metadata.contains(std::string(key));
  }

  // Returns whether the source is a DeepSpeed checkpoint whose names come from a job's
  // named_parameters().
  bool HasJobsNames() const {
    return source_.contents().format.starts_with("deepspeed") &&
           weights_.wrapper.starts_with(TrainingPrefix(Slot::kWeight));
  }

  // Returns the job's own name for the weights `name`. DeepSpeed looks a parameter up by that name,
  // so the prefixes that the job's wrappers added must stay.
  std::string JobsName(const std::string& name) const {
    const auto found = weights_.tensors.find(name);
    if (!HasJobsNames() || found == weights_.tensors.end()) return name;
    return source_.tensors()[found->second].name.substr(state_.prefix.size());
  }

  // Adam would silently start afresh if its moments were written as weights or as client state.
  void RefuseUnpairedMoments() const {
    for (const TensorInfo& tensor : source_.tensors()) {
      if (!view_.MayBeUnpairedMoment(tensor.name)) continue;
      Fail(ErrorKind::kInvalidArgument,
           {{"To make the names agree", {Set(Option::kRename)}},
            {"To leave it out", {Set(Option::kExclude)}}},
           "{}: {} is named like Adam's state, but there are no such weights.", source_.path(),
           Quoted(tensor.name));
    }
  }

  void AddWeights() {
    state_.prefix = HasJobsNames() ? TrainingPrefix(Slot::kWeight) : weights_.wrapper;
    for (const auto& [name, tensor] : weights_.tensors)
      state_.weights.emplace(JobsName(name), tensor);
  }

  void AddOthers() {
    for (const std::vector<size_t>* tensors : {&weights_.strays, &weights_.others}) {
      for (const size_t tensor : *tensors) {
        const std::string& name = source_.tensors()[tensor].name;
        if (HasJobsNames() && name.starts_with(state_.prefix)) {
          state_.weights.emplace(name.substr(state_.prefix.size()), tensor);
        } else {
          state_.others.push_back(name);
        }
      }
    }
    for (const ObjectInfo& object : source_.objects()) {
      if (!view_.IsOptimizerState(object.name) && !IsFileObject(object))
        state_.others.push_back(object.name);
    }
  }

  void AddGroups() {
    for (const Value& group : optimizer_.groups) {
      Value::Items members;
      for (const Value& member : ItemsOf(FindField(group, "params")))
        members.emplace_back(JobsName(KeyName(member)));
      state_.groups.push_back(WithParams(group, std::move(members)));
    }
  }

  void AddSettings() {
    for (const auto& [key, name] : optimizer_.settings) {
      if (HasMetadata(std::string(kScalarKeyPrefix) + key)) {
        unplaced_.push_back(name);
      } else if (!IsWrapperLayoutKey(key)) {
        state_.wrapper.emplace_back(key, source_.ReadObject(name));
      }
    }
  }

  Value ReadNumber(const std::string& name) const {
    const std::optional<size_t> tensor = source_.FindTensor(name);
    if (!tensor) return source_.ReadObject(name);
    const TensorInfo& info = source_.tensors()[*tensor];
    if (ElementCount(info.shape) != 1) return {};
    return ScalarFromBytes(info.dtype, ReadBox(source_, *tensor, WholeBox(info.shape)));
  }

  void AddOptimized(const std::string& name, const std::map<std::string, std::string>& entries) {
    const auto weights = weights_.tensors.find(name);
    const std::string& first = entries.begin()->second;
    // The second condition finds weights that were renamed without their state.
    if (weights == weights_.tensors.end() ||
        (HasJobsNames() && first.find(name) != std::string::npos &&
         first.find(JobsName(name)) == std::string::npos)) {
      Fail(ErrorKind::kInvalidArgument,
           {{"To make the names agree", {Set(Option::kRename)}},
            {"To leave the state out", {Set(Option::kExclude)}}},
           "{}: {} is optimizer state for {}, but there are no such weights.", source_.path(),
           Quoted(first), Quoted(state_.prefix + name));
    }
    TrainingState::Optimized optimized;
    for (const auto& [key, entry] : entries) {
      const std::optional<size_t> tensor = source_.FindTensor(entry);
      if (key == "step") {
        optimized.step = ReadNumber(entry);
        has_plain_step_ |= !tensor;
      } else if (tensor && IsCastable(source_.tensors()[*tensor].dtype) &&
                 source_.tensors()[*tensor].shape == source_.tensors()[weights->second].shape) {
        optimized.tensors.emplace(key, *tensor);
      } else if (tensor || source_.ReadObject(entry) != Value()) {
        unplaced_.push_back(entry);
      }
    }
    if (!optimized.tensors.empty()) state_.optimized.emplace(JobsName(name), std::move(optimized));
  }

  bool AnyGroupHas(std::string_view key) const {
    return std::ranges::any_of(
        state_.groups, [&](const Value& group) { return FindField(group, key) != nullptr; });
  }

  // Gives each parameter without a step count of its own the optimizer's, or else its group's.
  void FillSteps() {
    const auto fill = [&](const std::string& name, const Value& step) {
      const auto found = state_.optimized.find(name);
      if (found != state_.optimized.end() && !FloatOf(&found->second.step))
        found->second.step = step;
    };
    const Value common = optimizer_.step ? ReadNumber(*optimizer_.step) : Value();
    for (const auto& [name, step] : EntriesOf(&common)) fill(KeyName(name), step);
    for (const auto& [name, optimized] : state_.optimized) fill(name, common);
    for (const Value& group : state_.groups) {
      const Value* step = FindField(group, "step");
      for (const Value& name : ItemsOf(FindField(group, "params")))
        fill(KeyName(name), step != nullptr ? *step : Value());
    }
    // Only the fused optimizers have "bias_correction". PyTorch's Adam has "amsgrad", and needs its
    // step as a tensor today even if an old release stored an integer.
    state_.has_integer_step =
        AnyGroupHas("bias_correction") ||
        ((has_plain_step_ || HasMetadata(kIntegerStepKey)) && !AnyGroupHas("amsgrad"));
  }

  void RequirePlaceForAll() {
    std::vector<std::string> values;
    for (const std::string& name : optimizer_.unknown)
      (source_.FindObject(name) ? values : unplaced_).push_back(name);
    if (!unplaced_.empty()) {
      Fail(ErrorKind::kUnsupported,
           {{"To write the weights alone, without the optimizer state", {Set(Option::kExclude)}}},
           "{}: a universal checkpoint holds a step count and one float for each element of a "
           "weight, so training could not resume with the optimizer state {}.",
           source_.path(), QuotedList(unplaced_));
    }
    if (!values.empty())
      context_.Note("DeepSpeed has no use for these settings of the optimizer: " +
                    QuotedList(values));
  }

  const Source& source_;
  const Context& context_;
  ModelView view_;
  ModelWeights weights_;
  OptimizerState optimizer_;
  TrainingState state_;
  // True if some parameter's step count is a number, and not a tensor.
  bool has_plain_step_ = false;
  std::vector<std::string> unplaced_;  // State that a universal checkpoint cannot hold.
};

}  // namespace

TrainingState FindTrainingState(const Source& source, const Context& context) {
  return TrainingStateFinder(source, context).Run();
}

}  // namespace shardkeep::deepspeed
