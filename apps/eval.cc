#include <cmath>
#include <memory>

#include "apps/command.h"
#include "apps/output.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "train/config/config.h"
#include "train/eval/evaluate.h"

namespace shardkeep {
namespace {

struct Options {
  train::EvalOptions eval;
  std::optional<std::string> batch;
  std::optional<std::string> text;
  std::optional<std::string> layout;
  std::optional<std::string> out;
  std::optional<std::string> config;
  std::optional<std::string> tokenizer;
  std::optional<std::string> seq_len;
  std::optional<std::string> dtype;
  std::optional<std::string> device;
  bool json = false;
};

train::EvalOptions Resolve(const Options& options) {
  const auto require = [](bool holds, std::string_view problem) {
    if (!holds) Fail(ErrorKind::kInvalidArgument, "{}.", problem);
  };
  train::EvalOptions eval = options.eval;
  eval.batch = options.batch.value_or("");
  eval.text = options.text.value_or("");
  eval.layout = options.layout.value_or("");
  eval.out = options.out.value_or("");
  eval.config = options.config.value_or("");
  eval.tokenizer = options.tokenizer.value_or("");
  eval.seq_len = ParseDecimal(options.seq_len.value_or("")).value_or(0);
  eval.dtype = train::ParseModelDType(options.dtype.value_or("f32"), "--dtype");
  eval.device = options.device.value_or(eval.device);
  eval.seq_len_origin = "--seq-len";
  eval.layout_origin = "--layout";
  require(eval.batch.empty() != eval.text.empty(), "give either --batch or --text");
  require(!eval.grads || !eval.out.empty(), "--grads needs --out, to have somewhere to go");
  require(!options.seq_len || eval.seq_len > 0, "--seq-len must be a positive whole number");
  require(eval.batch.empty() || (!options.seq_len && !options.tokenizer),
          "--seq-len and --tokenizer are for --text");
  return eval;
}

int Run(const Options& options, const Context& context) {
  const auto [loss, labels, device] = train::Evaluate(Resolve(options), context);
  if (context.group().rank() != 0) return kExitSuccess;
  if (options.json) {
    PrintLine(fmt::format(R"({{"loss": {}, "tokens": {}}})",
                          std::isfinite(loss) ? fmt::format("{}", loss) : "null", labels));
    return kExitSuccess;
  }
  PrintLine(fmt::format("loss {:.6f}  perplexity {:.6g}  over {}, on {}", loss, std::exp(loss),
                        Counted(labels, "token"), device));
  if (options.out) PrintLine("Wrote " + *options.out);
  return kExitSuccess;
}

}  // namespace

Command EvalCommand() {
  const auto options = std::make_shared<Options>();
  return {
      .name = "eval",
      .summary = "Compute a model's loss, logits and gradients",
      .examples =
          "  shardkeep eval gpt2/ --text page.txt\n"
          "  mpirun -n 2 shardkeep eval run/ --batch b.safetensors --layout tp=2 --out "
          "o.safetensors",
      .arguments =
          {{"PATH", "", "A checkpoint of GPT-2, Llama, T5 or ESM-2, in any format",
            &options->eval.path},
           {"--batch", "FILE", "Safetensors with input_ids, labels and attention_mask",
            &options->batch},
           {"--text", "FILE", "Text; pairs in JSON Lines for T5; FASTA for ESM-2", &options->text},
           {"--layout", "L", "Such as tp=2,cp=2,pp=2; dp takes the remaining ranks",
            &options->layout},
           {"--sequence-parallel", "", "Split the tokens over the tp ranks too",
            &options->eval.sequence_parallel},
           {"--out", "FILE", "Write logits and loss as safetensors", &options->out},
           {"--grads", "", "Add each parameter's gradient to --out", &options->eval.grads},
           {"--dtype", "T", "Compute in f32 (the default) or bf16", &options->dtype, "f32 bf16"},
           {"--device", "D", "auto (the default), cpu or cuda", &options->device, "auto cpu cuda"},
           {"--config", "FILE", "A config.json, in place of the checkpoint's", &options->config},
           {"--tokenizer", "FILE", "A tokenizer.json or spiece.model, likewise",
            &options->tokenizer},
           {"--seq-len", "N", "Tokens in a window of text (default: the model's, up to 1024)",
            &options->seq_len},
           {"--json", "", "Print the result as JSON", &options->json}},
      .is_collective = true,
      .memory_advice = "Give a smaller batch or --seq-len, leave --out away, or use more ranks.",
      .run = [options](const Context& context) { return Run(*options, context); }};
}

}  // namespace shardkeep
