#include "convert/model/quantization.h"

#include <algorithm>
#include <initializer_list>
#include <map>
#include <ranges>
#include <string_view>
#include <utility>

#include "ckpt/base/text.h"
#include "ckpt/memory/cast.h"

namespace shardkeep {
namespace {

// Returns the part of `name` up to and including its last dot.
std::string_view ModuleOf(std::string_view name) { return name.substr(0, name.rfind('.') + 1); }

std::string_view LeafOf(std::string_view name) { return name.substr(name.rfind('.') + 1); }

// Returns whether one of `words` occurs in `text` between dots or underscores, in any letter case.
bool HasWord(std::string_view text, std::initializer_list<std::string_view> words) {
  std::string padded = "_" + AsciiLower(text) + "_";
  std::ranges::replace(padded, '.', '_');
  return std::ranges::any_of(words, [&](std::string_view word) {
    return padded.find(std::string("_").append(word).append("_")) != std::string::npos;
  });
}

bool NamesScale(std::string_view text) {
  return AsciiLower(text).find("scale") != std::string::npos ||
         HasWord(text, {"absmax", "absmax1", "centroids", "codebook", "codebooks", "lut", "qzeros",
                        "s", "scb", "shift", "suh", "svh", "zero", "zeros", "zp"});
}

bool NamesCodes(std::string_view leaf) {
  return HasWord(leaf, {"codes", "kernel", "packed", "qdata", "qweight", "weight", "weights"});
}

bool NamesBuffer(std::string_view leaf) {
  return HasWord(leaf, {"bias", "bitmask", "count", "counts", "ids", "idx", "index", "indices",
                        "mask", "masks", "perm", "position", "positions", "shape", "tril", "triu"});
}

bool IsNarrowFloat(DType dtype) { return IsFloat(dtype) && !IsCastable(dtype); }

// Returns the name without the suffixes that some libraries give to the codes of a weight.
std::string_view StemOf(std::string_view name) {
  for (const std::string_view suffix :
       {"._data", "._data", ".blocks", "_blocks", "_packed", ".qdata", "_qdata"}) {
    if (name.ends_with(suffix)) name.remove_suffix(suffix.size());
  }
  return name;
}

class QuantizationFinder {
 public:
  explicit QuantizationFinder(std::span<const TensorInfo> tensors)
      : tensors_(tensors), is_taken_(tensors.size()) {}

  std::vector<QuantizedWeight> Run() && {
    // The tensors that may hold codes, by their module.
    std::map<std::string_view, std::vector<size_t>> candidates;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (!MayHoldCodes(tensors_[i])) continue;
      is_taken_[i] = true;
      candidates[ModuleOf(StemOf(tensors_[i].name))].push_back(i);
    }
    for (const auto& [module, codes] : candidates) AddModule(module, codes);
    std::ranges::sort(found_, {}, &QuantizedWeight::codes);
    return std::move(found_);
  }

 private:
  // Returns the indices of the tensors whose names start with `prefix`.
  std::ranges::iota_view<size_t, size_t> Under(std::string_view prefix) const {
    const auto start = [&](const TensorInfo& tensor) {
      return std::string_view(tensor.name).substr(0, prefix.size());
    };
    const auto range = std::ranges::equal_range(tensors_, prefix, {}, start);
    return {static_cast<size_t>(range.begin() - tensors_.begin()),
            static_cast<size_t>(range.end() - tensors_.begin())};
  }

  // bitsandbytes (with `quant_storage`) and HQQ (with `view_as_float`) store their codes in a float
  // tensor, so that FSDP can shard it.
  bool IsPackedInFloats(const TensorInfo& tensor) const {
    if (!IsCastable(tensor.dtype)) return false;
    if (LeafOf(tensor.name) == "W_q")
      return !Under(std::string(ModuleOf(tensor.name)) + "nbits").empty();
    return !Under(tensor.name + ".absmax").empty() && !Under(tensor.name + ".quant_").empty();
  }

  bool MayHoldCodes(const TensorInfo& tensor) const {
    if (IsCastable(tensor.dtype)) return IsPackedInFloats(tensor);
    const std::string_view leaf = LeafOf(tensor.name);
    if (tensor.dtype == DType::kBool || tensor.dtype == DType::kC64 || NamesScale(leaf))
      return false;
    if (IsNarrowFloat(tensor.dtype)) return true;
    if (tensor.shape.empty() || NamesBuffer(leaf)) return false;
    // Indices in PyTorch have 64 bits, and the state of a random generator is a vector of bytes. So
    // only a matrix of narrower integers counts without a telling name.
    return NamesCodes(leaf) || (tensor.shape.size() > 1 && BitsPerElement(tensor.dtype) < 64);
  }

  // Returns the tensors whose names extend the weight's `stem`, as "weight_scale" and
  // "weight.absmax" do.
  std::vector<size_t> NamedAfter(std::string_view stem) const {
    std::vector<size_t> found;
    for (const char separator : {'.', '_'}) {
      for (const size_t i : Under(std::string(stem) + separator)) {
        const std::string_view rest = std::string_view(tensors_[i].name).substr(stem.size() + 1);
        const bool is_other_module = separator == '_' && rest.find('.') != std::string_view::npos;
        if (!is_taken_[i] && !is_other_module && rest != "bias") found.push_back(i);
      }
    }
    return found;
  }

  // Returns the module's own tensors that could describe its codes. There are none if the module
  // has an ordinary weight. The top level of a checkpoint is no layer, so only scales count there.
  std::vector<size_t> Siblings(std::string_view module) const {
    std::vector<size_t> found;
    for (const size_t i : Under(module)) {
      const std::string_view leaf = std::string_view(tensors_[i].name).substr(module.size());
      if (is_taken_[i] || leaf.find('.') != std::string_view::npos) continue;
      if (leaf == "weight" && IsCastable(tensors_[i].dtype)) return {};
      if (!HasWord(leaf, {"bias"}) && (!module.empty() || NamesScale(leaf))) found.push_back(i);
    }
    return found;
  }

  // Returns whether `other` holds the scales of `codes`. It does if its name says so, if it is a
  // float tensor and the codes are called a weight, or if it has one float for each row or group of
  // signed bytes.
  static bool IsScaleOf(const TensorInfo& other, const TensorInfo& codes) {
    if (NamesScale(LeafOf(other.name))) return true;
    if (!IsFloat(other.dtype)) return false;
    if (NamesCodes(LeafOf(codes.name))) return true;
    return codes.dtype == DType::kI8 && !other.shape.empty() &&
           ElementCount(other.shape) < ElementCount(codes.shape) &&
           std::ranges::count(codes.shape, other.shape[0]) > 0;
  }

  bool HasScaleAmong(const std::vector<size_t>& others, const TensorInfo& codes) const {
    return std::ranges::any_of(others, [&](size_t i) { return IsScaleOf(tensors_[i], codes); });
  }

  void Take(const std::vector<size_t>& auxiliaries, QuantizedWeight& weight) {
    for (const size_t i : auxiliaries) {
      is_taken_[i] = true;
      weight.auxiliaries.push_back(i);
    }
  }

  // Records the quantized weights among the `candidates` of `module`. A module of experts has
  // several weights, each with auxiliary tensors that are named after it. A linear layer has one
  // weight, and every other tensor in the layer but its bias describes that one.
  void AddModule(std::string_view module, const std::vector<size_t>& candidates) {
    std::vector<size_t> siblings = Siblings(module);
    for (const size_t index : candidates) {
      const TensorInfo& codes = tensors_[index];
      const std::string_view stem = StemOf(codes.name);
      const std::vector<size_t> own = NamedAfter(stem);
      const bool has_own_scale = HasScaleAmong(own, codes);
      if (!has_own_scale && !IsFloat(codes.dtype) && !HasScaleAmong(siblings, codes)) continue;

      std::string_view leaf = LeafOf(stem);
      if (leaf.starts_with('_')) leaf.remove_prefix(1);  // torchao writes "_weight_qdata".
      const bool keeps_name = has_own_scale || IsNarrowFloat(codes.dtype);
      QuantizedWeight weight{std::string(module).append(keeps_name ? leaf : "weight"), index,
                             IsCastable(codes.dtype)};
      Take(own, weight);
      if (candidates.size() == 1 || !has_own_scale) {
        std::erase_if(siblings, [&](size_t i) { return is_taken_[i]; });
        Take(std::exchange(siblings, {}), weight);
      }
      std::ranges::sort(weight.auxiliaries);
      found_.push_back(std::move(weight));
    }
  }

  std::span<const TensorInfo> tensors_;
  // True for each tensor that may hold codes, or that belongs to a weight already.
  std::vector<bool> is_taken_;
  std::vector<QuantizedWeight> found_;
};

}  // namespace

std::vector<QuantizedWeight> FindQuantizedWeights(std::span<const TensorInfo> tensors) {
  return QuantizationFinder(tensors).Run();
}

}  // namespace shardkeep
