#include "convert/formats/megatron/export_state.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"
#include "convert/formats/megatron/export_optimizer.h"
#include "convert/formats/megatron/extra_state.h"
#include "convert/model/megatron/arguments.h"
#include "convert/model/megatron/optimizer_keys.h"
#include "convert/model/megatron/state.h"
#include "convert/transform/derivation.h"

namespace shardkeep::megatron {
namespace {

Value WithLayout(Value args, const Layout& layout, const std::string& path) {
  const Parallelism old = ParallelismOf(args, path);
  const auto set = [&](const std::string& name, Value value) {
    args = WithField(args, name, std::move(value));
  };
  const auto update = [&](const std::string& name, Value value) {
    if (FindField(args, name) != nullptr) set(name, std::move(value));
  };
  set("tensor_model_parallel_size", layout.tp);
  set("pipeline_model_parallel_size", layout.pp);
  set("virtual_pipeline_model_parallel_size", layout.vpp > 1 ? Value(layout.vpp) : Value());
  set("expert_model_parallel_size", layout.ep);
  update("transformer_pipeline_model_parallel_size", layout.pp);
  if (layout.tp != old.tp) update("expert_tensor_parallel_size", layout.tp);
  update("context_parallel_size", layout.cp);
  // Megatron takes its expert-parallel ranks out of the data-parallel ones.
  update("data_parallel_size", layout.dp * layout.ep);
  update("world_size", layout.tp * layout.pp * layout.cp * layout.dp * layout.ep);
  if (layout.pp == old.pp && layout.vpp == old.vpp) return args;
  for (const char* name :
       {"num_virtual_stages_per_pipeline_rank", "pipeline_model_parallel_layout",
        "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"}) {
    update(name, Value());
  }
  const std::optional<int64_t> layers = IntOf(FindField(args, "num_layers"));
  update("num_layers_per_virtual_pipeline_stage",
         layers && layout.vpp > 1 ? Value(*layers / layout.pp / layout.vpp) : Value());
  return args;
}

void CheckLayoutFits(const Value& args, const Layout& layout, const std::string& path) {
  const auto require = [&](std::string_view argument, int64_t fallback, std::string_view axis,
                           int64_t size) {
    const int64_t count = IntOf(FindField(args, argument)).value_or(fallback);
    if (count % size == 0) return;
    Fail(ErrorKind::kInvalidArgument, {{"To choose another layout", {Set(Option::kLayout)}}},
         "{}: {} is {}, which {}={} does not divide.", path, argument, count, axis, size);
  };
  require("num_attention_heads", 0, "tp", layout.tp);
  require("ffn_hidden_size", 0, "tp", layout.tp);
  require("moe_ffn_hidden_size", 0, "tp", layout.tp);
  // Several tensor-parallel ranks may share one query group.
  const int64_t groups = IntOf(FindField(args, "num_query_groups")).value_or(1);
  if (IsSet(args, "group_query_attention") && groups > 0 && layout.tp % groups != 0)
    require("num_query_groups", 0, "tp", layout.tp);
  require("num_experts", 1, "ep", layout.ep);
  // An uneven pipeline is the job's own choice, so long as each stage has a layer.
  const int64_t layers = IntOf(FindField(args, "num_layers")).value_or(layout.pp * layout.vpp);
  if (layers < layout.pp * layout.vpp) {
    Fail(ErrorKind::kInvalidArgument, {{"To choose another layout", {Set(Option::kLayout)}}},
         "{}: {} cannot fill pp={} and vpp={}.", path, Counted(layers, "layer"), layout.pp,
         layout.vpp);
  }
}

// Returns whether `name` has more after the numbers of a sharded object's name, as when another
// format took the object apart.
bool IsFragment(std::string_view name) {
  return IsShardedObjectName(name) &&
         name.find_first_not_of("0123456789._", name.rfind("/shard") + 6) != name.npos;
}

// Drops the random and rerun state of single ranks if the parallel sizes have changed. Megatron
// asks for each rank's state whenever the stored arguments name the job's own sizes.
void DropRankState(Derivation& derivation, const Value& old_args, const Value& args,
                   const Context& context) {
  const auto differs = [&](std::string_view name) {
    return IntOf(FindField(old_args, name)) != IntOf(FindField(args, name));
  };
  const bool model_moved = differs("tensor_model_parallel_size") ||
                           differs("pipeline_model_parallel_size") ||
                           ParallelismOf(old_args, derivation.base->path()).ep !=
                               ParallelismOf(args, derivation.base->path()).ep;
  const bool world_moved = model_moved || differs("world_size");
  // The legacy layout keeps each rank's rerun state inline, and only the first rank's was read.
  const bool rerun_moved =
      world_moved ||
      FindField(ObjectOrNone(*derivation.base, "rerun_state_machine"), "sharded") != nullptr;
  const bool rng_moved = IsSet(args, "data_parallel_random_init") ? world_moved : model_moved;
  std::vector<std::string> dropped;
  std::erase_if(derivation.objects, [&](const Derivation::Object& object) {
    const std::string& name = object.info.name;
    const bool drop = ((rng_moved || IsFragment(name)) && name.starts_with(kRandomStatePrefix)) ||
                      (rerun_moved && name.starts_with("rerun_state_machine"));
    if (drop) dropped.push_back(name);
    return drop;
  });
  if (dropped.empty()) return;
  context.Note("these belong to the ranks of the old layout, so they are left out: " +
               QuotedList(dropped));
}

// Returns `args` with flags that describe what is stored. Without the no_save flags, Megatron would
// ask for state that is not there.
Value WithTrueFlags(Value args, const Derivation& derivation) {
  if (FindField(args, "ckpt_format") != nullptr)
    args = WithField(args, "ckpt_format", "torch_dist");
  if (FindField(args, "use_dist_ckpt") != nullptr) args = WithField(args, "use_dist_ckpt", true);
  const auto is_rng = [](const auto& object) {
    return object.info.name.starts_with(kRandomStatePrefix);
  };
  const auto is_optimizer = [](const auto& tensor) {
    return IsOptimizerBucket(tensor.info) || StateKey::Parse(tensor.info.name);
  };
  if (std::ranges::none_of(derivation.objects, is_rng)) args = WithField(args, "no_save_rng", true);
  if (std::ranges::none_of(derivation.tensors, is_optimizer))
    args = WithField(args, "no_save_optim", true);
  return args;
}

// Drops the YAML files of settings, whose place the arguments take. Megatron-Bridge's file stays if
// it is still true.
void DropStaleSettings(Derivation& derivation, const Value& old_args, const Value& args) {
  const std::string& path = derivation.base->path();
  const bool is_stale =
      ParallelismOf(old_args, path) != ParallelismOf(args, path) || IsSet(args, kOutdatedArgument);
  std::erase_if(derivation.objects, [&](const Derivation::Object& object) {
    return object.info.name == kNemoSettingsObject ||
           (is_stale && object.info.name == kBridgeSettingsObject);
  });
}

}  // namespace

SourcePtr StateForExport(SourcePtr source, const std::optional<Layout>& layout,
                         const Context& context) {
  const std::string path = source->path();
  if (!source->FindObject("args")) {
    Fail(ErrorKind::kInvalidArgument,
         {{"If you chose which names to include, and the source has it",
           {Set(Option::kInclude, {"args"})}},
          {"If you excluded it", {Unset(Option::kExclude)}}},
         "{}: a Megatron checkpoint needs its arguments, and the object 'args' is not there. If a "
         "filter dropped it, let it pass.",
         path);
  }
  const auto arguments_of = [&](const Source& from) {
    const Value args = from.ReadObject("args");
    return layout ? WithLayout(args, *layout, path) : args;
  };
  const Value old_args = source->ReadObject("args");
  if (layout) CheckLayoutFits(old_args, *layout, path);
  const Parallelism sizes = ParallelismOf(arguments_of(*source), path);
  source = OptimizerForExport(std::move(source), sizes, context);

  const Value args = arguments_of(*source);
  Derivation derivation(source);
  DropRankState(derivation, old_args, args, context);
  derivation.SetValue("args", WithTrueFlags(args, derivation));
  // Without checkpoint_version, Megatron assumes its first version and reorders the attention
  // weights.
  if (!source->FindObject("checkpoint_version")) derivation.SetValue("checkpoint_version", 3.0);
  // Megatron's --use-checkpoint-args reads the iteration even from a release.
  if (!source->FindObject("iteration")) derivation.SetValue("iteration", 0);
  DropStaleSettings(derivation, old_args, args);
  AddExtraStates(derivation, args);
  return std::move(derivation).Finish();
}

}  // namespace shardkeep::megatron
