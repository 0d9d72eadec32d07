// Writes a small GPT-2 with random weights as a Hugging Face directory, for trying Shardkeep
// without a download. It shows a save from one process, and a conversion through the library.
#include <array>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <list>
#include <random>
#include <string>
#include <vector>

#include "ckpt/shardkeep.h"
#include "convert/convert.h"

namespace sk = shardkeep;

namespace {

constexpr int64_t kWidth = 128;
constexpr int kLayers = 4;
constexpr const char* kConfig = R"({
  "architectures": ["GPT2LMHeadModel"],
  "model_type": "gpt2",
  "dtype": "float32",
  "n_embd": 128,
  "n_head": 4,
  "n_layer": 4,
  "n_positions": 256,
  "vocab_size": 1001,
  "bos_token_id": 1000,
  "eos_token_id": 1000
}
)";

// Returns a tokenizer with one token for each byte, under the printable name that GPT-2 gives it.
std::string ByteTokenizer() {
  std::string vocabulary;
  for (int byte = 0, renamed = 0; byte < 256; ++byte) {
    const bool is_printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    std::array<char, 32> entry = {};
    std::snprintf(entry.data(), entry.size(), R"(%s"\u%04x": %d)", byte > 0 ? ", " : "",
                  is_printable ? byte : 256 + renamed++, byte);
    vocabulary += entry.data();
  }
  const std::string byte_level =
      R"({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true})";
  return R"({"version": "1.0", "added_tokens": [], "pre_tokenizer": )" + byte_level +
         R"(, "decoder": )" + byte_level +
         R"(, "model": {"type": "BPE", "merges": [], "vocab": {)" + vocabulary + "}}}\n";
}

void WriteModel(const std::string& directory) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the same model every time.
  std::mt19937 random(1);
  std::list<std::vector<float>> memory;
  sk::StateDict state;
  const auto add = [&](const std::string& name, const sk::Dims& shape, float mean = 0) {
    std::normal_distribution<float> normal(mean, 0.02F);
    std::vector<float>& values = memory.emplace_back(sk::ElementCount(shape));
    for (float& value : values) value = normal(random);
    state.Add(sk::Whole("transformer." + name, shape), sk::DType::kF32, values.data());
  };
  const auto add_linear = [&](const std::string& name, int64_t inputs, int64_t outputs) {
    add(name + ".weight", {inputs, outputs});
    add(name + ".bias", {outputs});
  };
  const auto add_norm = [&](const std::string& name) {
    add(name + ".weight", {kWidth}, 1);
    add(name + ".bias", {kWidth});
  };

  add("wte.weight", {1001, kWidth});
  add("wpe.weight", {256, kWidth});
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string block = "h." + std::to_string(layer);
    add_norm(block + ".ln_1");
    add_linear(block + ".attn.c_attn", kWidth, 3 * kWidth);
    add_linear(block + ".attn.c_proj", kWidth, kWidth);
    add_norm(block + ".ln_2");
    add_linear(block + ".mlp.c_fc", kWidth, 4 * kWidth);
    add_linear(block + ".mlp.c_proj", 4 * kWidth, kWidth);
  }
  add_norm("ln_f");
  state.SetObject("files/config.json", sk::Value::Bytes(kConfig));
  state.SetObject("files/tokenizer.json", sk::Value::Bytes(ByteTokenizer()));

  std::string scratch = std::filesystem::temp_directory_path() / "small-gpt2-XXXXXX";
  if (mkdtemp(scratch.data()) == nullptr) throw std::runtime_error("cannot create " + scratch);
  sk::Save(state, scratch);
  sk::Convert(sk::OpenCheckpoint(scratch), directory, {}, {.format = sk::Format::kHf});
  std::filesystem::remove_all(scratch);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 || argv[1][0] == '-') {
    std::fputs("usage: make_small_gpt2 DIRECTORY\n", stderr);
    return 2;
  }
  try {
    WriteModel(argv[1]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
