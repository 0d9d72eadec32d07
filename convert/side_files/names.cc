#include "convert/side_files/names.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "ckpt/base/text.h"
#include "ckpt/model/naming.h"
#include "ckpt/native/format/file_names.h"

namespace shardkeep {
namespace {

constexpr auto kRoles = std::to_array<std::pair<const char*, FileRole>>({
    {"config.json", FileRole::kConfig},
    {"tokenizer.json", FileRole::kVocabulary},
    {"tokenizer.[0-9]*.json", FileRole::kVocabulary},
    {"tokenizer.bin", FileRole::kVocabulary},
    {"tokenizer.model.v*", FileRole::kVocabulary},
    {"*tokenizer*.model", FileRole::kVocabulary},
    {"tiktoken.model", FileRole::kVocabulary},
    {"spiece.model", FileRole::kVocabulary},
    {"spm*.model", FileRole::kVocabulary},
    {"sentencepiece*.model", FileRole::kVocabulary},
    {"*.spm", FileRole::kVocabulary},
    {"*.tiktoken", FileRole::kVocabulary},
    {"*.tokenizer", FileRole::kVocabulary},
    {"tekken.json", FileRole::kVocabulary},
    {"vocab.json", FileRole::kVocabulary},
    {"vocab.txt", FileRole::kVocabulary},
    {"vocab-src.json", FileRole::kVocabulary},
    {"tokenizer_config.json", FileRole::kTokenizerSettings},
    {"special_tokens_map.json", FileRole::kTokenizerSettings},
    {"added_tokens.json", FileRole::kTokenizerSettings},
    {"merges.txt", FileRole::kTokenizerPart},
    {"bpe.codes", FileRole::kTokenizerPart},
    {"dict.txt", FileRole::kTokenizerPart},
    {"normalizer.json", FileRole::kTokenizerPart},
    {"vocab-tgt.json", FileRole::kTokenizerPart},
    {"target_vocab.json", FileRole::kTokenizerPart},
    {"entity_vocab.json", FileRole::kTokenizerPart},
    {"word_shape.json", FileRole::kTokenizerPart},
    {"word_pronunciation.json", FileRole::kTokenizerPart},
    {"emoji.json", FileRole::kTokenizerPart},
    {"byte_maps.json", FileRole::kTokenizerPart},
    {"chat_template.jinja", FileRole::kChatTemplate},
    {"chat_template.json", FileRole::kChatTemplate},
    {"preprocessor_config.json", FileRole::kProcessor},
    {"processor_config.json", FileRole::kProcessor},
    {"video_preprocessor_config.json", FileRole::kProcessor},
    {"audio_tokenizer_config.json", FileRole::kProcessor},
    {"adapter_config.json", FileRole::kAdapter},
    {"adapter_model.safetensors", FileRole::kAdapter},
    {"adapter_model.bin", FileRole::kAdapter},
    {"hf_quant_config.json", FileRole::kQuantization},
    {"quantize_config.json", FileRole::kQuantization},
    {"quant_config.json", FileRole::kQuantization},
    {"quantization_config.json", FileRole::kQuantization},
    {"generation_config.json", FileRole::kSettings},
    {"modules.json", FileRole::kSettings},
    {"sentence_*_config.json", FileRole::kSettings},
    {"config_sentence_transformers.json", FileRole::kSettings},
    {"params.json", FileRole::kSettings},
});

// The names in kLogNames, kTrainingStateNames and kForeignDirectories are never side files, at any
// depth.
constexpr auto kLogNames =
    std::to_array({"*.log", "*.log.[0-9]*", "*tfevents*", "nohup.out", "slurm-*.out", "slurm-*.err",
                   "trainer_log.jsonl", "log.txt"});

constexpr auto kTrainingStateNames = std::to_array({
    // transformers' Trainer and Accelerate write these files.
    "optimizer*.pt",
    "optimizer*.pth",
    "optimizer*.bin",
    "optimizer*.safetensors",
    "scheduler*.pt",
    "scheduler*.bin",
    "scaler.pt",
    "rng_state*",
    "random_states_*.pkl",
    "sampler.bin",
    "sampler_[0-9]*.bin",
    "dl_state_dict*.bin",
    "custom_checkpoint_*.pkl",
    "trainer_state.json",
    "training_args.bin",
    "pytorch_model_fsdp*",
    // DCP, DeepSpeed and Megatron write these files.
    "*.distcp",
    "__[0-9]*.metadata",
    "*_optim_states.pt",
    "*_model_states.pt",
    "latest",
    "latest_universal",
    "zero_to_fp32.py",
    "latest_checkpointed_iteration.txt",
    "*train_state.pt",
    "run_config.yaml",
});

constexpr auto kForeignDirectories = std::to_array({
    // These directories hold logs and caches.
    "runs",
    "logs",
    "wandb",
    "mlruns",
    "tensorboard",
    "lightning_logs",
    "__pycache__",
    "node_modules",
    "lost+found",
    // These directories are the steps of a run.
    "checkpoints",
    "checkpoint[-_][0-9]*",
    "checkpoint-last",
    "checkpoint-best",
    "checkpoint-final",
    "tmp-checkpoint-*",
    "global_step*",
    "step[-_][0-9]*",
    "iter_[0-9]*",
    "mp_rank_*",
    // These directories hold the same weights for other runtimes.
    "onnx",
    "openvino",
    "coreml",
    "gguf",
    "*.mlpackage",
    "*.mlmodelc",
});

// At the top of a model's directory, files of these names are the model's own weights or copies of
// them. In a subdirectory they may be the weights of an extra module, and so can be side files.
constexpr auto kWeightCopyNames = std::to_array({
    "model.safetensors",
    "model.*.safetensors",
    "*[0-9]-of-[0-9]*.safetensors",
    "*.safetensors.index*.json",
    "pytorch_model.bin",
    "pytorch_model.*.bin",
    "pytorch_model*[0-9]-of-[0-9]*.bin",
    "*.bin.index*.json",
    "consolidated*.pt",
    "consolidated*.pth",
    "consolidated*.safetensors",
    "model.pt",
    "model.pth",
    "model.bin",
    "model.npz",
    "model.keras",
    "model*.h5",
    "tf_model*.h5",
    "tf_model*.json",
    "saved_model.pb",
    "flax_model*.msgpack",
    "flax_model*.json",
    "rust_model.ot",
    "openvino_model*",
    "*model*.onnx",
    "*model*.onnx[._]data",
    "*.gguf",
    "*.ggml",
    "ggml-*.bin",
    "*.tflite",
    "*.mlmodel",
    "*.nemo",
    "*.ckpt",
    "*.ckpt.*",
});

bool MatchesOneOf(std::span<const char* const> patterns, const std::string& name) {
  return std::ranges::any_of(patterns,
                             [&](const char* pattern) { return MatchesGlob(pattern, name); });
}

bool IsSideFileComponent(const std::string& name, bool is_directory) {
  constexpr size_t kMaxFileNameBytes = 255;
  if (name.empty() || name[0] == '.' || name.size() > kMaxFileNameBytes) return false;
  if (name != kManifestName && IsNativeFileName(name)) return false;
  return !MatchesOneOf(kLogNames, name) && !MatchesOneOf(kTrainingStateNames, name) &&
         !(is_directory && MatchesOneOf(kForeignDirectories, name));
}

}  // namespace

FileRole RoleOfFile(const std::string& name) {
  if (name.find('/') != std::string::npos) {
    return MatchesGlob("additional_chat_templates/*.jinja", name) ? FileRole::kChatTemplate
                                                                  : FileRole::kOther;
  }
  for (const auto& [pattern, role] : kRoles) {
    if (MatchesGlob(pattern, name)) return role;
  }
  return FileRole::kOther;
}

bool IsTokenizerFile(const std::string& name) {
  const FileRole role = RoleOfFile(name);
  return role == FileRole::kVocabulary || role == FileRole::kTokenizerSettings ||
         role == FileRole::kTokenizerPart || role == FileRole::kChatTemplate;
}

bool HasWeightsExtension(const std::string& name) {
  constexpr auto kExtensions =
      std::to_array({"*.safetensors", "*.bin", "*.pt", "*.pth", "*.h5", "*.hdf5"});
  return MatchesOneOf(kExtensions, name) && !IsTokenizerFile(name);
}

bool IsSideFileName(std::string_view name) {
  constexpr size_t kMaxPathBytes = 2048;
  if (name.size() > kMaxPathBytes || Printable(name) != name) return false;
  const std::string top(name.substr(0, name.find('/')));
  if (top == kSpareDirectory || MatchesOneOf(kWeightCopyNames, top)) return false;
  // Publishers keep copies of the weights, in their own formats, in "original" and "metal".
  if ((top == "original" || top == "metal") && HasWeightsExtension(std::string(name)) &&
      !IsTokenizerFile(std::string(name.substr(name.rfind('/') + 1)))) {
    return false;
  }
  for (size_t slash = name.find('/'); slash != std::string_view::npos; slash = name.find('/')) {
    if (!IsSideFileComponent(std::string(name.substr(0, slash)), true)) return false;
    name.remove_prefix(slash + 1);
  }
  // PyTorch keeps the ranks' slices beside the weights that it has consolidated from them.
  if (MatchesGlob("shard-[0-9]*-model-*-of-*.safetensors", std::string(name))) return false;
  return IsSideFileComponent(std::string(name), false) && !name.ends_with(".gguf");
}

bool IsSideFile(const ObjectInfo& object) {
  return IsFileObject(object) && IsSideFileName(object.name.substr(kFilePrefix.size()));
}

std::vector<std::string> SideFileNames(const Source& source) {
  std::vector<std::string> names;
  for (const ObjectInfo& object : source.objects()) {
    if (IsSideFile(object)) names.push_back(object.name.substr(kFilePrefix.size()));
  }
  return names;
}

}  // namespace shardkeep
