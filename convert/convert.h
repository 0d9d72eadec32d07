// Converts a checkpoint to another format, dtype or layout. This is what `shardkeep convert` runs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/dtype.h"
#include "ckpt/model/source.h"
#include "ckpt/save.h"
#include "convert/formats/format.h"
#include "convert/transform/select.h"

namespace shardkeep {

// The degrees of parallelism that a checkpoint is cut for. Each field is a number of ranks or
// stages.
struct Layout {
  // The size of tensor parallelism.
  int64_t tp = 1;
  // The number of pipeline stages.
  int64_t pp = 1;
  // The number of virtual pipeline stages on each rank.
  int64_t vpp = 1;
  // The size of expert parallelism.
  int64_t ep = 1;
  // The size of data parallelism, which cuts tensors along their first dimension as FSDP does.
  int64_t dp = 1;
  // The size of context parallelism. It only repeats the weights, so it changes nothing that is
  // stored.
  int64_t cp = 1;

  // Returns whether the cuts depend on the model's architecture, which a rule file describes.
  bool NeedsRules() const { return tp > 1 || pp > 1 || vpp > 1 || ep > 1; }
};

// Parses a layout such as "tp=2,pp=2,dp=4", in which a missing axis is 1. Throws Error
// (kInvalidArgument) if `text` is not one.
Layout ParseLayout(std::string_view text);

// The framework whose names and tensor layouts a model's weights follow: Hugging Face's
// transformers, or Megatron.
enum class Naming : uint8_t { kHf, kMegatron };

// The options of Convert. Its steps apply in this order: take the master weights, filter, rename,
// translate, cast, and cut for the layout. A pattern is an fnmatch pattern, in which '*' also
// matches dots. docs/cli.md has the details.
struct ConvertOptions {
  // The format to write. By default the extension of the path decides, as in FormatForPath.
  std::optional<Format> format;
  // If there are any patterns here, only the tensors and objects whose names in the source match
  // one are kept. Side files, such as config.json, are kept without a match.
  std::vector<std::string> include;
  // The tensors, objects and side files whose names in the source match one of these patterns are
  // left out.
  std::vector<std::string> exclude;
  // Each tensor and object is renamed by the first of these changes whose prefix it has.
  std::vector<PrefixChange> renames;
  // The dtype to cast floating-point weights to. Optimizer state keeps its own dtype.
  std::optional<DType> dtype;
  // The layout to cut the tensors for. By default they stay whole. Only the native format, DCP and
  // Megatron's take one.
  std::optional<Layout> layout;
  // The path of the architecture's rule file, or the name of a built-in one. By default the
  // `model_type` in the model's config.json chooses the rules.
  std::string rules_path;
  // The path of a config.json that is added to the model, or replaces its own. If the path is a
  // directory, the tokenizer and the other side files are taken from there too, and a Hugging Face
  // export is checked against the weights there.
  std::string config_path;
  // The bound on the peak resident memory of each process.
  int64_t max_memory_bytes = kDefaultMaxMemoryBytes;
  // The most bytes of tensors in one file of a Hugging Face export, unless one tensor is larger.
  int64_t max_shard_bytes = 5'000'000'000;
  // If true, a checkpoint at the path is replaced. Unrelated files in its directory stay.
  bool overwrite = false;
  // If true, the conversion is planned and checked, but nothing is written.
  bool dry_run = false;
  // If true, the optimizer's FP32 master weights take the place of the rounded weights.
  bool master_weights = false;
  // The names to translate the weights and the optimizer state to. By default names stay as they
  // are, unless the format is hf, megatron or deepspeed-universal, which each imply a naming.
  std::optional<Naming> naming;
  // Patterns for tensors that `dtype` leaves alone, besides those that it never casts.
  std::vector<std::string> keep_dtype;
  // If true, a model that lacks weights, or one part of a checkpoint, is converted and not refused.
  bool allow_incomplete = false;
  // If a value differed between the ranks that saved it, and its name in the source matches one of
  // these patterns, the lowest rank's copy is taken. Any other such value must be left out.
  std::vector<std::string> take_first;
};

// What a conversion has written, or would write if it were not a dry run.
struct ConvertReport {
  // The format of the result.
  Format format = {};
  // The tensors and objects of the result, with their cuts.
  Contents contents;
  // The files of the result, as they were planned. A native shard has a number in place of its
  // name, and its size counts only the tensors' bytes.
  std::vector<StoredFile> files;
  // If a Hugging Face model could not be fully checked against its configuration, this is a clause
  // that says what was not checked. Otherwise it is empty.
  std::string unchecked;
};

// Streams `source` into a new checkpoint at `path`, which appears atomically and is durable on
// return. Whatever the format cannot hold is left out, and `context` gets a note about it. All
// ranks must call this together, and a failure throws the same Error on all of them. The kind is
// kAlreadyExists if `path` is taken and may not be replaced.
ConvertReport Convert(const SourcePtr& source, const std::string& path, const Context& context = {},
                      const ConvertOptions& options = {});

}  // namespace shardkeep
