#include "tests/train/loop/tiny_run.h"

#include <utility>

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "ckpt/diff.h"
#include "ckpt/open.h"
#include "tests/support/thread_ranks.h"
#include "train/device/philox.h"

namespace shardkeep::train {
namespace {

constexpr int kVocabulary = 150;

// In this run, buckets are so small that parameters span several, and gradient clipping takes
// effect.
constexpr const char* kRun = R"(
model.config = "config.json"
data = { seq_len = 24, validation_fraction = 0.1 }
train = { steps = 3, global_batch = 8, device = "cpu" }
optimizer = { lr = 3e-3, weight_decay = 0.1, max_grad_norm = 0.5, bucket_size = "8KiB" }
)";

std::string RandomTokens(uint32_t count) {
  const std::string header =
      fmt::format("{{'descr': '|u1', 'fortran_order': False, 'shape': ({},), }}\n", count);
  std::string file("\x93NUMPY\x01\x00", 8);
  AppendScalar(file, static_cast<uint16_t>(header.size()));
  file += header;
  for (uint32_t i = 0; i < count; ++i) file += static_cast<char>(Philox(1, {i})[0] % kVocabulary);
  return file;
}

std::string RandomProteins(uint32_t residues) {
  std::string file;
  for (uint32_t i = 0, end = 0; i < residues; ++i) {
    const PhiloxWords draws = Philox(2, {i});
    if (i == end) {
      file += "\n>protein\n";
      end += 1 + draws[1] % 30 * (draws[2] % 30) / 28;
    }
    file += static_cast<char>('K' + draws[0] % 16);
  }
  return file;
}

struct Recorder final : Callback {
  void OnMetrics(const StepMetrics& metrics) override { steps.push_back(metrics); }

  std::vector<StepMetrics> steps;
};

}  // namespace

std::string TinyGpt2(int heads, int layers, bool tied) {
  return fmt::format(
      R"({{"model_type": "gpt2", "vocab_size": {}, "n_positions": 32, "n_embd": {}, "n_head": {},
           "n_layer": {}, "initializer_range": 0.2, "tie_word_embeddings": {}}})",
      kVocabulary, 2 * heads, heads, layers, tied);
}

std::string TinyLlama(int heads, int kv_heads, int layers, bool tied) {
  return fmt::format(
      R"({{"model_type": "llama", "vocab_size": {}, "hidden_size": 16, "intermediate_size": 24,
           "num_attention_heads": {}, "num_key_value_heads": {}, "head_dim": 4,
           "num_hidden_layers": {}, "initializer_range": 0.2, "attention_dropout": 0.5,
           "attention_bias": true, "pad_token_id": 70, "tie_word_embeddings": {}}})",
      kVocabulary, heads, kv_heads, layers, tied);
}

std::string TinyT5(int heads, int encoder_layers, int decoder_layers, bool is_v1_1) {
  return fmt::format(
      R"({{"model_type": "t5", "vocab_size": {}, "d_model": 12, "d_kv": 4, "d_ff": 20, "num_heads": {},
           "num_layers": {}, "num_decoder_layers": {}, "relative_attention_num_buckets": 8,
           "relative_attention_max_distance": 10, "feed_forward_proj": "{}",
           "tie_word_embeddings": {}}})",
      kVocabulary, heads, encoder_layers, decoder_layers, is_v1_1 ? "gated-gelu" : "relu",
      !is_v1_1);
}

std::string TinyEsm(int heads, int layers) {
  return fmt::format(
      R"({{"model_type": "esm", "vocab_size": 33, "hidden_size": {}, "intermediate_size": 20,
           "num_attention_heads": {}, "num_hidden_layers": {}, "initializer_range": 0.2,
           "position_embedding_type": "rotary", "token_dropout": true, "pad_token_id": 1,
           "mask_token_id": 32, "layer_norm_eps": 1e-5}})",
      4 * heads, heads, layers);
}

TinyRun::TinyRun(const std::string& model, uint32_t tokens) {
  const bool is_esm = model.find("esm") != std::string::npos;
  data_ = is_esm ? "proteins.fasta" : "tokens.npy";
  testing::Spill(Path("config.json"), model);
  testing::Spill(Path(data_), is_esm ? RandomProteins(tokens) : RandomTokens(tokens));
  testing::Spill(Path("run.toml"), kRun);
}

void TinyRun::With(int ranks, const std::string& name, Changes changes,
                   const std::function<void(Trainer&, const Context&)>& body) const {
  changes.insert(changes.begin(), "data.path=" + data_);
  changes.push_back("checkpoint.dir=" + name);
  testing::RunRanks(
      ranks,
      [&](const Context& context, int) {
        Trainer trainer(ReadConfig(Path("run.toml"), changes, context), context);
        body(trainer, context);
      },
      {.threads = 1, .on_note = [&](const std::string& note) { notes_.push_back(note); }});
}

std::vector<StepMetrics> TinyRun::Train(int ranks, const std::string& name, Changes changes) const {
  Recorder recorder;
  With(ranks, name, std::move(changes), [&](Trainer& trainer, const Context& context) {
    if (context.group().rank() == 0) trainer.AddCallback(recorder);
    trainer.Fit();
  });
  return recorder.steps;
}

std::vector<std::string> Differences(const std::string& a, const std::string& b) {
  std::vector<std::string> names;
  for (const Difference& difference : Diff(*OpenCheckpoint(a), *OpenCheckpoint(b)).differences) {
    names.push_back(difference.name);
  }
  return names;
}

void ExpectOnCurve(const std::vector<StepMetrics>& steps, const std::vector<StepMetrics>& curve,
                   double tolerance) {
  ASSERT_FALSE(steps.empty());
  for (const StepMetrics& step : steps) {
    const StepMetrics& expected = curve.at(step.step - 1);
    SCOPED_TRACE(fmt::format("step {}", step.step));
    EXPECT_NEAR(step.loss, expected.loss, tolerance);
    EXPECT_NEAR(step.grad_norm / expected.grad_norm, 1, tolerance);
    EXPECT_NEAR(step.validation_loss.value_or(0), expected.validation_loss.value_or(0), tolerance);
    EXPECT_EQ(step.lr, expected.lr);
    EXPECT_EQ(step.consumed_samples, expected.consumed_samples);
    EXPECT_EQ(step.tokens, expected.tokens);
  }
}

}  // namespace shardkeep::train
