#include "convert/formats/megatron/export_optimizer.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"
#include "convert/model/megatron/buckets.h"
#include "convert/model/megatron/optimizer_keys.h"
#include "convert/model/megatron/state.h"

namespace shardkeep::megatron {
namespace {

// Returns whether `tensor` is a buffer that the distributed optimizer gathered. Such a buffer has
// lost the bounds of its buckets, which Megatron needs to load it.
bool IsGathered(const TensorInfo& tensor) {
  const std::optional<GroupKey> group = GroupKey::Parse(tensor.name);
  const std::optional<BucketKey> key = group ? BucketKey::Parse(group->rest) : std::nullopt;
  return key && !key->bucket;
}

const Value* GroupsOf(const Value& fields) {
  const Value* inner = FindField(fields, "optimizer");
  const Value* groups = FindField(inner != nullptr ? *inner : fields, "param_groups");
  return groups != nullptr && IsSequence(*groups) ? groups : nullptr;
}

Value WithGroups(const Value& fields, Value::Items groups) {
  const Value* inner = FindField(fields, "optimizer");
  const Value changed =
      WithField(inner != nullptr ? *inner : fields, "param_groups", Value::List(std::move(groups)));
  return inner != nullptr ? WithField(fields, "optimizer", changed) : changed;
}

bool IsMoment(const TensorInfo& tensor) {
  const std::optional<StateKey> key = StateKey::Parse(tensor.name);
  return key && key->state == "exp_avg_sq";
}

// Returns the step count of optimizer state from another framework. Moments must have one, or the
// export would be a release, from which Megatron loads only the weights.
int64_t StepOfForeignState(const Source& source) {
  const Value step =
      ObjectOrNone(source, source.FindObject("optimizer.step") ? "optimizer.step" : "iteration");
  if (!IntOf(&step) && std::ranges::any_of(source.tensors(), IsMoment)) {
    Fail(ErrorKind::kInvalidArgument,
         {{"If an entry such as 'step' counts the optimizer's updates",
           {Set(Option::kRename, {"step=optimizer.step"})}},
          {"To write the weights alone, without the optimizer state", {Set(Option::kExclude)}}},
         "{}: Adam's moments are stored without the step count that Megatron needs to resume from "
         "them.",
         source.path());
  }
  return IntOf(&step).value_or(0);
}

// Returns the object "optimizer" for state that comes from another framework, with parameter groups
// made from the arguments. Megatron identifies a group by its first four fields.
Value FieldsFromArguments(const Source& source, const Context& context) {
  const Value args = source.ReadObject("args");
  Value group = Value::Dict({{"wd_mult", 1.0},
                             {"lr_mult", 1.0},
                             {"is_expert_parallel", false},
                             {"is_decoupled_lr", false},
                             {"bias_correction", true},
                             {"step", StepOfForeignState(source)}});
  std::vector<std::string> missing;
  const auto set = [&](const std::string& field, bool is_known, const Value& value) {
    if (is_known) {
      group = WithField(group, field, value);
    } else {
      missing.push_back(field);
    }
  };
  for (const auto& [field, argument] :
       {std::pair{"lr", "lr"}, {"eps", "adam_eps"}, {"weight_decay", "weight_decay"}}) {
    const std::optional<double> value = FloatOf(FindField(args, argument));
    set(field, value.has_value(), value.value_or(0));
  }
  const std::optional<double> first = FloatOf(FindField(args, "adam_beta1"));
  const std::optional<double> second = FloatOf(FindField(args, "adam_beta2"));
  set("betas", first && second, Value::Tuple({first.value_or(0), second.value_or(0)}));
  // Megatron-Core after 0.19 also identifies a group by the bounds of its learning rate.
  if (const std::optional<double> rate = FloatOf(FindField(args, "lr")))
    group = WithField(WithField(group, "max_lr", *rate), "min_lr",
                      FloatOf(FindField(args, "min_lr")).value_or(0));
  if (!missing.empty()) {
    context.Note(
        "the optimizer's tensors are written, but the source does not give Megatron's " +
            QuotedList(missing) +
            ". The job stops at its first step unless it sets those in its parameter groups. "
            "To store them, give lr, adam_beta1, adam_beta2, adam_eps and weight_decay under "
            "[megatron.args] in a rule file.",
        {{"To apply that file", {Set(Option::kRules)}}});
  }
  const Value undecayed = WithField(WithField(group, "wd_mult", 0.0), "weight_decay", 0.0);
  return Value::Dict(
      {{"optimizer", Value::Dict({{"param_groups", Value::List({group, undecayed})}})}});
}

// Returns the state of a scheduler at the start of a constant rate, since Megatron-LM needs one
// beside the optimizer state. Under Megatron's --override-opt_param-scheduler, the job's own
// schedule replaces it.
Value ConstantSchedule(const Value& args) {
  return Value::Dict({{"max_lr", FloatOf(FindField(args, "lr")).value_or(0)},
                      {"min_lr", FloatOf(FindField(args, "min_lr")).value_or(0)},
                      {"lr_warmup_steps", 0},
                      {"lr_decay_steps", 1},
                      {"lr_decay_style", "constant"},
                      {"num_steps", 0}});
}

// Returns the `chain` of optimizers with the experts' optimizer added or removed, as
// `has_expert_optimizer` says. The experts have one of their own only with expert parallelism.
Value::Items ChainFor(Value::Items chain, bool has_expert_optimizer) {
  const Value* groups = GroupsOf(chain.back());
  if (groups == nullptr) return chain;
  Value::Items expert_groups = groups->items();
  const bool had = std::ranges::any_of(
      expert_groups, [](const Value& group) { return IsSet(group, "is_expert_parallel"); });
  if (had && !has_expert_optimizer && chain.size() > 1) chain.pop_back();
  if (!had && has_expert_optimizer) {
    for (Value& group : expert_groups) group = WithField(group, "is_expert_parallel", true);
    chain.push_back(WithGroups(chain.back(), std::move(expert_groups)));
  }
  return chain;
}

}  // namespace

SourcePtr OptimizerForExport(SourcePtr source, const Parallelism& sizes, const Context& context) {
  const Value args = source->ReadObject("args");
  if (sizes != ParallelismOf(args, source->path()) ||
      std::ranges::any_of(source->tensors(), IsGathered)) {
    source = NameOptimizerBuckets(std::move(source), context);
  }
  if (std::ranges::none_of(source->tensors(), [](const TensorInfo& tensor) {
        return StateKey::Parse(tensor.name).has_value();
      })) {
    return source;
  }
  Value::Items chain = SplitChain(ObjectOrNone(*source, "optimizer"));
  const bool is_megatrons = !chain.empty() && GroupsOf(chain[0]) != nullptr;
  const bool is_distributed = !is_megatrons || FindField(chain[0], kShardingTypeField) != nullptr;
  if (!is_megatrons) chain = {FieldsFromArguments(*source, context)};
  if (sizes.ep > 1 || sizes.expert_tp == sizes.tp) chain = ChainFor(std::move(chain), sizes.ep > 1);

  Derivation derivation(source);
  for (Derivation::Tensor& tensor : derivation.tensors) {
    std::optional<StateKey> key = StateKey::Parse(tensor.info.name);
    if (!key) continue;
    if (is_distributed && key->state == kPlainMaster) key->state = kMaster;
    tensor.info.name = key->Name();
  }
  if (!is_megatrons && !source->FindObject("iteration"))
    derivation.SetValue("iteration", StepOfForeignState(*source));
  if (!source->FindObject("opt_param_scheduler") && !source->FindObject("lr_scheduler"))
    derivation.SetValue("opt_param_scheduler", ConstantSchedule(args));
  if (is_distributed) {
    DeclareFullyReshardable(derivation, std::move(chain));
  } else {
    derivation.SetValue("optimizer", JoinChain(chain));
    derivation.SetValue("content_metadata", WithField(ObjectOrNone(*source, "content_metadata"),
                                                      "chained_optim_avoid_prefix", true));
  }
  return std::move(derivation).Finish();
}

}  // namespace shardkeep::megatron
