#include "convert/translate/master_proof.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/parallel.h"
#include "ckpt/base/text.h"
#include "ckpt/ops/element_comparison.h"
#include "ckpt/stream/stream.h"
#include "convert/formats/table.h"
#include "convert/model/megatron/masters.h"
#include "convert/translate/arguments.h"

namespace shardkeep {
namespace {

using megatron::Elements;

bool AreRoundings(Elements masters, Elements weights) {
  // The weights may have been cast since they were trained.
  for (const DType trained : {weights.dtype, DType::kBF16, DType::kF16}) {
    if (megatron::RoundTo(masters, trained, weights)) return true;
  }
  if (BitsPerElement(weights.dtype) != 16) return false;
  // Optimizers that truncate, or that round ties away from zero, may be off by one unit in the last
  // place.
  const Tolerance last_place{.absolute = 0x1p-24,
                             .relative = weights.dtype == DType::kBF16 ? 0x1p-7 : 0x1p-10};
  return CompareElements(masters.dtype, AsBytes(masters.bytes).data(), weights.dtype,
                         AsBytes(weights.bytes).data(),
                         std::ssize(weights.bytes) / ByteCount(weights.dtype, 1), last_place)
             .count == 0;
}

void RequireRoundings(const Source& source, size_t master, size_t weight, Elements masters,
                      Elements weights) {
  if (AreRoundings(masters, weights)) return;
  Fail(ErrorKind::kUnsupported,
       {{"To convert the weights as they are, and give up the optimizer's state",
         {Set(Option::kExclude), Unset(Option::kMasterWeights)}}},
       "{}: the master weights {} do not round to {}. They are stale, or remainders of an "
       "optimizer that is not recorded as precision-aware.",
       source.path(), Quoted(source.tensors()[master].name), Quoted(source.tensors()[weight].name));
}

void CompareEnds(const Source& source, size_t master, size_t weight) {
  constexpr int64_t kSampleElements = 4096;
  const Box whole = WholeBox(source.tensors()[weight].shape);
  const int64_t count = ElementCount(whole.shape);
  const int64_t head = std::min(count, kSampleElements);
  for (const Range range : {Range{0, head}, Range{std::max(head, count - head), count}}) {
    if (range.empty()) continue;
    const auto read = [&](size_t tensor) {
      return ReadFlat(source, tensor, whole, range, {.is_spot_check = true});
    };
    RequireRoundings(source, master, weight, {source.tensors()[master].dtype, read(master)},
                     {source.tensors()[weight].dtype, read(weight)});
  }
}

// Returns whether the weights should be their master weights rounded. That does not hold if
// Megatron trained with FP8 or FP4 weights or with 16-bit master weights, which it stores in wider
// dtypes than they had.
bool HasRoundedWeights(const Source& source) {
  const Variables args = ReadArgs(source).value_or(Variables());
  const std::string master_dtype = FormatValue(Evaluate("main_params_dtype", args));
  return !Holds("fp8_param_gather or fp8_param or fp4_param_gather or fp4_param", args) &&
         master_dtype.find("float16") == std::string::npos;
}

}  // namespace

SourcePtr WithMastersProved(SourcePtr source, const SlotTable& table) {
  if (table[Slot::kMaster].empty() || !HasRoundedWeights(*source)) return source;
  std::map<size_t, size_t> weights;
  std::vector<std::pair<size_t, size_t>> sampled;
  for (const auto& [name, master] : table[Slot::kMaster]) {
    const auto weight = table[Slot::kWeight].find(name);
    if (weight == table[Slot::kWeight].end()) continue;
    const TensorInfo& a = source->tensors()[master];
    const TensorInfo& b = source->tensors()[weight->second];
    const bool is_one_array = a.alias_of.value_or(a.name) == b.alias_of.value_or(b.name) ||
                              (a.read_group != 0 && a.read_group == b.read_group);
    const bool is_comparable =
        a.shape == b.shape && a.dtype == DType::kF32 &&
        (b.dtype == DType::kBF16 || b.dtype == DType::kF16 || b.dtype == DType::kF32);
    if (is_one_array || !is_comparable) continue;
    // The reader, such as DeepSpeed's, has checked each rank's file against the weights. So the
    // only fault left is that a whole tensor is stale, which its two ends show without a second
    // pass over the model.
    if (TraitsOf(source->contents()).compares_master_weights) {
      sampled.emplace_back(master, weight->second);
    } else {
      weights.emplace(source->TensorIndex(a.alias_of.value_or(a.name)), weight->second);
    }
  }
  ParallelFor(std::ssize(sampled), ResolveThreads(0),
              [&](int64_t i) { CompareEnds(*source, sampled[i].first, sampled[i].second); });
  if (weights.empty()) return source;
  return megatron::WithMastersCompared(std::move(source), std::move(weights),
                                       [](const Source& from, const megatron::MasterTile& tile) {
                                         RequireRoundings(from, tile.master, tile.weight,
                                                          tile.masters, tile.weights);
                                       });
}

}  // namespace shardkeep
