#include "convert/deepspeed/training_state.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/cast.h"
#include "ckpt/stream/stream.h"
#include "convert/deepspeed/optimizer_names.h"
#include "convert/deepspeed/small_state.h"
#include "convert/hf/config.h"
#include "convert/hf/hf_weights.h"
#include "convert/names.h"

namespace shardkeep::deepspeed {
namespace {

bool HasWeightsUnder(const Source& source, std::string_view prefix) {
  return std::ranges::any_of(source.tensors(), [&](const TensorInfo& tensor) {
    return tensor.name.starts_with(prefix) && !IsOptimizerState(tensor.name);
  });
}

// "model." is also the start of many a bare model's own names.
std::string FindPrefix(const Source& source, const OptimizerNames& optimizer) {
  const bool is_from_deepspeed = source.contents().metadata.contains(std::string(kVersionKey)) &&
                                 !source.FindObject(kConfigObject);
  if (!IsTrainingState(source) && !is_from_deepspeed) return "";
  const std::string named = optimizer.parameters.empty() ? "" : optimizer.parameters.begin()->first;
  // The last is from the AppState of PyTorch's manual.
  for (const std::string prefix :
       {"state_dict.", "model_state_dict.", "module.", "model.", "app.model."}) {
    if (source.FindTensor(prefix + named)) return prefix;
    if (HasWeightsUnder(source, prefix) && !source.FindTensor(named) &&
        !HasWeightsUnder(source, "lm_head.")) {
      return prefix;
    }
  }
  return "";
}

Value ReadNumber(const Source& source, const std::string& name) {
  const std::optional<size_t> tensor = source.FindTensor(name);
  if (!tensor) return source.ReadObject(name);
  const TensorInfo& info = source.tensors()[*tensor];
  if (ElementCount(info.shape) != 1) return {};
  return ScalarFromBytes(info.dtype, ReadBox(source, *tensor, WholeBox(info.shape)));
}

void AddOptimized(const Source& source, const std::string& name,
                  const std::map<std::string, std::string>& entries, TrainingState& state,
                  std::vector<std::string>& left_out) {
  const auto weights = state.weights.find(name);
  if (weights == state.weights.end()) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: {} is optimizer state for {}, but there are no such weights. Make the names agree "
         "with --rename, or leave the state out with --exclude.",
         source.path(), Quoted(entries.begin()->second), Quoted(state.prefix + name));
  }
  const size_t model = weights->second;
  TrainingState::Optimized optimized;
  for (const auto& [key, entry] : entries) {
    const std::optional<size_t> tensor = source.FindTensor(entry);
    if (key == "step") {
      optimized.step = ReadNumber(source, entry);
    } else if (tensor && IsCastable(source.tensors()[*tensor].dtype) &&
               source.tensors()[*tensor].shape == source.tensors()[model].shape) {
      optimized.tensors.emplace(IsMasterKey(key) ? kMasterKey : key, *tensor);
    } else {
      left_out.push_back(entry);
    }
  }
  if (!optimized.tensors.empty()) state.optimized.emplace(name, std::move(optimized));
}

// For parameters without a count of their own: the optimizer's, or else their group's.
void FillSteps(const Value& common, TrainingState& state) {
  const auto fill = [&](const std::string& name, const Value& step) {
    const auto found = state.optimized.find(name);
    if (found != state.optimized.end() && !FloatOf(&found->second.step)) found->second.step = step;
  };
  for (const auto& [name, step] : EntriesOf(&common)) fill(KeyName(name), step);
  for (const auto& [name, optimized] : state.optimized) fill(name, common);
  for (const Value& group : state.groups) {
    const Value* step = FindField(group, "step");
    for (const Value& name : ItemsOf(FindField(group, "params")))
      fill(KeyName(name), step != nullptr ? *step : Value());
  }
}

}  // namespace

TrainingState FindTrainingState(const Source& source, const Context& context) {
  if (HasWeightsUnder(source, "mp_rank_00.")) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: these are the slices of model-parallel ranks, and a universal checkpoint holds whole "
         "tensors. DeepSpeed's ds_to_universal can join them.",
         source.path());
  }
  OptimizerNames optimizer = FindOptimizerNames(source);
  TrainingState state{.prefix = FindPrefix(source, optimizer)};
  for (size_t i = 0; i < source.tensors().size(); ++i) {
    const std::string& name = source.tensors()[i].name;
    if (optimizer.all.contains(name)) continue;
    if (name.starts_with(state.prefix)) {
      state.weights.emplace(name.substr(state.prefix.size()), i);
    } else {
      state.others.push_back(name);
    }
  }
  if (state.weights.empty())
    Fail(ErrorKind::kInvalidArgument, "{}: there are no model weights to export.", source.path());
  for (const ObjectInfo& object : source.objects()) {
    if (!optimizer.all.contains(object.name) && !IsFileObject(object))
      state.others.push_back(object.name);
  }

  const auto is_under_model = [](const auto& entry) { return entry.first.starts_with("model."); };
  if (optimizer.parameters.empty() && !source.FindObject(kConfigObject) &&
      std::ranges::all_of(state.weights, is_under_model)) {
    context.Note(
        fmt::format("'model.' is kept as a part of the model's own names. If it is not, add "
                    "--rename {0}model.={0}",
                    state.prefix));
  }

  NameParameters(source, state.prefix, state.weights, optimizer, context);
  state.groups = std::move(optimizer.groups);
  state.wrapper = std::move(optimizer.wrapper);
  std::vector<std::string>& left_out = optimizer.unknown;
  for (const auto& [name, entries] : optimizer.parameters)
    AddOptimized(source, name, entries, state, left_out);
  FillSteps(optimizer.step ? ReadNumber(source, *optimizer.step) : Value(), state);

  const auto is_tensor = [&](const std::string& name) {
    return source.FindTensor(name).has_value();
  };
  if (state.optimized.empty() && std::ranges::any_of(left_out, is_tensor)) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: it is not certain which weights this optimizer state belongs to: {}. Leave it out "
         "with --exclude to write the weights alone.",
         source.path(), QuotedList(left_out));
  }
  if (!left_out.empty()) {
    context.Note(
        "warning: a universal checkpoint has no place for this optimizer state, so it is "
        "left out: " +
        QuotedList(left_out));
  }
  return state;
}

}  // namespace shardkeep::deepspeed
