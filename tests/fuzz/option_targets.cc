// This file has the fuzz targets whose input says how to convert. Each input is applied to a small
// GPT-2.
#include "ckpt/base/error.h"
#include "ckpt/save.h"
#include "convert/open_source.h"
#include "convert/rules/rules.h"
#include "tests/fuzz/sandbox.h"
#include "tests/fuzz/targets.h"

namespace shardkeep::fuzz {
namespace {

const testing::MemoryDisk& ModelDisk() {
  static const testing::MemoryDisk kDisk = [] {
    std::vector<float> zeros(256);
    StateDict state;
    const auto add = [&](const std::string& name, const Dims& shape) {
      state.Add(Whole("transformer." + name, shape), DType::kF32, zeros.data());
    };
    const auto add_with_bias = [&](const std::string& name, const Dims& shape) {
      add(name + ".weight", shape);
      add(name + ".bias", {shape.back()});
    };
    add("wte.weight", {13, 4});
    add("wpe.weight", {3, 4});
    add_with_bias("ln_f", {4});
    for (const std::string layer : {"h.0.", "h.1."}) {
      add_with_bias(layer + "ln_1", {4});
      add_with_bias(layer + "ln_2", {4});
      add_with_bias(layer + "attn.c_attn", {4, 12});
      add_with_bias(layer + "attn.c_proj", {4, 4});
      add_with_bias(layer + "mlp.c_fc", {4, 16});
      add_with_bias(layer + "mlp.c_proj", {16, 4});
    }
    state.SetObject("files/config.json", Value::Bytes(R"({"model_type": "gpt2", "n_layer": 2,
        "n_head": 2, "n_embd": 4, "n_positions": 3, "vocab_size": 13})"));
    const Sandbox sandbox;
    Save(state, "/in", sandbox.context());
    return sandbox.Snapshot();
  }();
  return kDisk;
}

}  // namespace

void RuleFile(std::string_view text) {
  ParseRules(text, "rules.toml");
  Sandbox sandbox(ModelDisk());
  sandbox.Put("/rules.toml", text);
  const SourcePtr model = OpenSource("/in", sandbox.context());
  ConvertOptions options{
      .format = Format::kShardkeep, .rules_path = "/rules.toml", .dry_run = true};
  options.layout = {.tp = 2, .pp = 2};
  const bool is_cut = Try([&] { sandbox.ConvertAndVerify(model, options); });
  options.naming = Naming::kMegatron;
  options.layout.reset();
  const bool is_translated = Try([&] { sandbox.ConvertAndVerify(model, options); });
  if (!is_cut || !is_translated) throw Error(ErrorKind::kInvalidArgument, "they do not fit");
}

void Layout(std::string_view text) {
  const auto layout = ParseLayout(text);
  Sandbox sandbox(ModelDisk());
  const SourcePtr model = OpenSource("/in", sandbox.context());
  for (const Format format : {Format::kShardkeep, Format::kMegatron})
    sandbox.ConvertAndVerify(model, {.format = format, .layout = layout, .dry_run = true});
}

}  // namespace shardkeep::fuzz
