#include "convert/formats/deepspeed/master_check.h"

#include <algorithm>
#include <map>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/memory/cast.h"
#include "ckpt/model/tiling.h"
#include "ckpt/ops/element_comparison.h"
#include "ckpt/stream/stream.h"
#include "convert/containers/stored/record.h"
#include "convert/model/deepspeed_state.h"

namespace shardkeep::deepspeed {
namespace {

// Returns whether the `count` elements of `master` round to `weights`. Kernels do not all round to
// nearest, so the last place may differ.
bool RoundsTo(DType master_dtype, const std::string& master, DType dtype,
              const std::string& weights, int64_t count) {
  std::string rounded(weights.size(), '\0');
  std::byte* data = AsMutableBytes(rounded).data();
  CastElements(master_dtype, AsBytes(master).data(), dtype, data, count);
  if (rounded == weights) return true;
  const Tolerance last_place{0x1p-24, dtype == DType::kBF16 ? 0x1p-7 : 0x1p-10};
  return CompareElements(dtype, AsBytes(weights).data(), dtype, data, count, last_place).count == 0;
}

// Returns `count` elements of `array` from `from` on, or nothing if they are not stored plainly. It
// bypasses FileSet::Read, which would oblige a conversion to read and check the whole record.
std::optional<std::string> Peek(const FileSet& files, const StoredArray& array, int64_t from,
                                int64_t count) {
  const RecordPlace& place = array.record->place();
  if (place.inflated_bytes || array.big_endian || array.negate || !IsRowMajor(array) ||
      !IsCastable(array.dtype)) {
    return std::nullopt;
  }
  const int64_t begin = place.bytes.begin + ByteCount(array.dtype, array.offset + from);
  return ReadRange(*files.Open(place.file), {begin, begin + ByteCount(array.dtype, count)});
}

void CompareAll(const Source& source, const std::string& weights_name,
                const std::string& master_name, const std::string& path) {
  const size_t weights = source.TensorIndex(weights_name);
  const size_t master = source.TensorIndex(master_name);
  const TensorInfo& info = source.tensors()[master];
  const Tiling tiles(WholeBox(info.shape), info.dtype, kMiB);
  for (int64_t i = 0; i < tiles.size(); ++i) {
    if (RoundsTo(info.dtype, ReadBox(source, master, tiles[i]), source.tensors()[weights].dtype,
                 ReadBox(source, weights, tiles[i]), ElementCount(tiles[i].shape))) {
      continue;
    }
    Fail(ErrorKind::kCorrupt,
         "{}: tensor {} is not the rounding of {}. The files are from different saves or runs, or "
         "the weights were changed without the optimizer, which would undo that on resuming.",
         path, Quoted(weights_name), Quoted(master_name));
  }
}

// Returns whether `config` has an option that lets the weights lag behind the master weights, or
// that quantizes them.
bool MayDiffer(const Value* config) {
  return FieldOf(FieldOf(config, "zero_optimization"), "zenflow") != nullptr ||
         FieldOf(config, "quantize_training") != nullptr ||
         FieldOf(config, "compression_training") != nullptr;
}

struct Sample {
  const std::string* name = nullptr;
  const StoredArray* weights = nullptr;
  std::optional<Chunk> chunk;
};

void CheckSample(Assembly& assembly, const ModelStates& states, const Sample& sample,
                 std::optional<int64_t> step, int64_t engine_step, bool& warned) {
  const int64_t at = FlatIndex(WholeBox(sample.weights->shape), sample.chunk->box.offset);
  if (SampleAgrees(assembly.files(), *sample.weights, at, sample.chunk->array, 0).value_or(true))
    return;
  const std::string& path = sample.chunk->array.record->path();
  // Different steps or different weights alone occur in healthy runs: after a fresh optimizer, or
  // with averaged weights swapped in. Only both together are an error.
  if (step && *step != engine_step) {
    FailMixed(path, states.file.path,
              fmt::format("the step is {} here and {} there, and the weights of {} differ", *step,
                          engine_step, Quoted(*sample.name)));
  }
  if (std::exchange(warned, true)) return;
  const std::string mismatch =
      fmt::format("the master weights of {} in {} are not the weights in {}", Quoted(*sample.name),
                  Printable(BaseName(path)), BaseName(states.file.path));
  assembly.SetMetadata(std::string(kMasterMismatchKey), mismatch);
  assembly.context().Warn(fmt::format(
      "{}: {}. The files may be from different saves or runs; 'shardkeep verify' compares "
      "them all.",
      assembly.path(), mismatch));
}

}  // namespace

std::optional<bool> SampleAgrees(const FileSet& files, const StoredArray& weights, int64_t at,
                                 const StoredArray& master, int64_t from) {
  constexpr int64_t kSampleElements = 64;
  const int64_t count = std::min(
      {kSampleElements, ElementCount(weights.shape) - at, ElementCount(master.shape) - from});
  const std::optional<std::string> low = Peek(files, weights, at, count);
  const std::optional<std::string> high = Peek(files, master, from, count);
  if (!low || !high) return std::nullopt;
  return RoundsTo(master.dtype, *high, weights.dtype, *low, count);
}

void CheckAgreement(Assembly& assembly, const std::string& prefix, const ModelStates& states,
                    const StoredTensors& masters, std::optional<int64_t> step) {
  const Value& root = states.file.root;
  const int64_t steps = IntOf(FindField(root, "global_steps")).value_or(0);
  const int64_t skipped = IntOf(FindField(root, "skipped_steps")).value_or(0);
  // Only an optimizer step copies the master weights to the weights, so there must have been one.
  if (skipped < 0 || steps <= skipped || MayDiffer(FindField(root, "ds_config"))) return;
  std::map<size_t, Sample> samples;  // The largest chunk of each file.
  for (const auto& [name, master] : masters) {
    const StoredArray* weights = states.WholeWeights(name, master.shape);
    if (weights == nullptr || !IsCastable(weights->dtype)) continue;
    const std::string weights_name = fmt::format("{}model.{}", prefix, name);
    assembly.AddCheck(
        states.file.number, weights_name,
        [weights_name, path = states.file.path,
         master_name = fmt::format("{}optimizer.master.{}", prefix, name)](const Source& source) {
          CompareAll(source, weights_name, master_name, path);
        });
    for (const Chunk& chunk : master.chunks()) {
      Sample& sample = samples[chunk.array.record->place().file];
      if (!sample.chunk || ElementCount(sample.chunk->box.shape) < ElementCount(chunk.box.shape))
        sample = {&name, weights, chunk};
    }
  }
  bool warned = false;
  for (const auto& [file, sample] : samples)
    CheckSample(assembly, states, sample, step, steps - skipped, warned);
}

}  // namespace shardkeep::deepspeed
