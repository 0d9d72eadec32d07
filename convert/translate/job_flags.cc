#include "convert/translate/job_flags.h"

#include <algorithm>
#include <string>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"
#include "convert/model/megatron/arguments.h"
#include "convert/model/small_reads.h"
#include "convert/translate/arguments.h"

namespace shardkeep {
namespace {

// Returns `value` as it is typed after a flag. A whole number is written without a fraction, since
// several flags take only integers.
std::string FlagValue(const Value& value) {
  if (const std::optional<int64_t> whole = CountIn(value)) return std::to_string(*whole);
  if (const std::optional<double> number = FloatOf(&value)) return fmt::format("{}", *number);
  if (!IsSequence(value)) return Printable(KeyName(value));
  std::vector<std::string> items;
  for (const Value& item : value.items()) items.push_back(FlagValue(item));
  return fmt::format("{}", fmt::join(items, ","));
}

std::string FlagsOf(const Assignments& table, const Variables& variables) {
  std::string text;
  for (const auto& [flag, value] : EvaluateAll(table, variables)) {
    if (value.kind() == Value::Kind::kNull || value == Value(false)) continue;
    text += value == Value(true) ? " --" + flag : fmt::format(" --{} {}", flag, FlagValue(value));
  }
  return text;
}

// Returns the flags for the layout, the dtype and the training state, each with the expression for
// its value.
Assignments LoadingFlags() {
  return {
      {"ckpt-format", "'torch_dist'"},
      {"tensor-model-parallel-size", "tensor_model_parallel_size or 1"},
      {"pipeline-model-parallel-size", "pipeline_model_parallel_size or 1"},
      {"num-virtual-stages-per-pipeline-rank", "virtual_pipeline_model_parallel_size"},
      {"expert-model-parallel-size", "num_experts and expert_model_parallel_size"},
      {"padded-vocab-size", "padded_vocab_size"},
      {"bf16", "bf16"},
      {"fp16", "fp16"},
      {"finetune", "not iteration"},
      {"no-load-optim", "iteration > 0 and not resumes"},
      {"use-distributed-optimizer", "resumes and use_distributed_optimizer"},
      {"override-opt_param-scheduler", "resumes and not schedule_steps"},
      {"lr", "resumes and not schedule_steps and lr"},
      {"min-lr", "resumes and not schedule_steps and min_lr"},
      {"weight-decay", "resumes and not schedule_steps and weight_decay"},
  };
}

// Returns "name=value" for each argument that changes the model and has no flag in the table.
std::vector<std::string> SettingsWithoutFlags(const Variables& args) {
  const Translation& common = MegatronRules().megatron;
  std::vector<std::string> settings;
  for (const auto& [name, neutral] : common.neutral) {
    std::string flag = name;
    std::ranges::replace(flag, '_', '-');
    const Value value = Evaluate(name, args);
    if (!IsNeutral(name, value) && !common.flags.contains(flag))
      settings.push_back(fmt::format("{}={}", name, FormatValue(value)));
  }
  return settings;
}

}  // namespace

void NoteJobFlags(const Source& state, const Context& context) {
  const std::optional<Variables> args = ReadArgs(state);
  if (!args) return;
  const Translation& common = MegatronRules().megatron;
  Variables variables = WithDerived(WithFactsOf(state, *args));
  variables["iteration"] = megatron::ObjectOrNone(state, "iteration");
  variables["resumes"] = Holds("iteration > 0 and not no_save_optim", variables);
  variables["schedule_steps"] =
      Evaluate("schedule['num_steps']",
               {{"schedule", megatron::ObjectOrNone(state, "opt_param_scheduler")}});
  Assignments flags = LoadingFlags();
  if (AreFromCommandLine(*args)) {
    context.Note("to load this, give Megatron-LM the flags of the job that saved it, with these:" +
                 FlagsOf(flags, variables));
    return;
  }
  flags.insert(common.flags.begin(), common.flags.end());
  context.Note("to load this, give Megatron-LM these flags:" + FlagsOf(flags, variables));
  NoteJobNeeds(common, variables, context);
  if (const std::vector<std::string> settings = SettingsWithoutFlags(*args); !settings.empty())
    context.Note(fmt::format("the job also needs the settings {}", fmt::join(settings, ", ")));
}

void NoteJobNeeds(const Translation& translation, const Variables& variables,
                  const Context& context) {
  for (const auto& [condition, text] : translation.needs) {
    if (Holds(condition, variables))
      context.Note("for a Megatron job to compute this model, " + Printable(text));
  }
}

}  // namespace shardkeep
