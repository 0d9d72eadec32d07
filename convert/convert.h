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

// The degrees of parallelism that a checkpoint is cut for.
struct Layout {
  int64_t tp = 1;
  int64_t pp = 1;
  int64_t vpp = 1;
  int64_t ep = 1;
  int64_t dp = 1;
  int64_t cp = 1;  // Repeats the weights, so it changes nothing that is stored.

  bool NeedsRules() const { return tp > 1 || pp > 1 || vpp > 1 || ep > 1; }
};

// "tp=2,pp=2,dp=4"; a missing axis is 1. Throws Error (kInvalidArgument).
Layout ParseLayout(std::string_view text);

// Whose names and layouts the tensors of a model have.
enum class Naming : uint8_t { kHf, kMegatron };

// The steps apply in this order: filter, rename, translate, cast, layout. docs/cli.md has the
// details.
struct ConvertOptions {
  std::optional<Format> format;  // By default, FormatForPath decides.
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  std::vector<PrefixChange> renames;
  std::optional<DType> dtype;    // Of floating-point weights; optimizer state keeps its own.
  std::optional<Layout> layout;  // For the native format, DCP and Megatron.
  std::string rules_path;        // A rule file, or the name of a built-in one.
  std::string config_path;       // A config.json, or a directory with tokenizer files too.
  int64_t max_memory_bytes = kDefaultMaxMemoryBytes;
  int64_t max_shard_bytes = 5'000'000'000;  // For Hugging Face.
  bool overwrite = false;
  bool dry_run = false;  // Plan and check, but write nothing.
  // Before all else, put the optimizer's FP32 master copies in the place of the rounded weights.
  bool master_weights = false;
  // By default names stay, unless the format is hf, megatron or deepspeed-universal.
  std::optional<Naming> naming;
  std::vector<std::string> keep_dtype;  // Patterns for further tensors that `dtype` leaves alone.
  bool allow_incomplete = false;        // Export a model even though it lacks weights.
  // Patterns over the source's names. Of a matching value that differed between the ranks that
  // saved it, the lowest rank's copy is taken. Any other such value must be left out.
  std::vector<std::string> take_first;
};

struct ConvertReport {
  Format format = {};
  Contents contents;  // The tensors and objects of the result, with their cuts.
  std::vector<StoredFile>
      files;  // As planned. Native shards are numbered, with their payload's size.
  // For a Hugging Face model, a clause on what there was no evidence to check, or empty.
  std::string unchecked;
};

// Collective. Streams `source` into a new checkpoint at `path`, atomically and durably. What the
// format cannot hold gets a note. A failure throws the same Error on all ranks.
ConvertReport Convert(const SourcePtr& source, const std::string& path, const Context& context = {},
                      const ConvertOptions& options = {});

}  // namespace shardkeep
