#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// Builds a Source over another by editing its lists of tensors and objects. A derived tensor moves
// no bytes itself: it turns a wanted piece into pieces of the base's tensors over the same memory.
struct Derivation {
  using Mapping = std::function<void(const Piece& wanted, std::vector<TensorRead>& base_reads)>;

  struct Tensor {
    TensorInfo info;
    size_t base = 0;  // The tensor that this is, perhaps renamed, unless there is a mapping.
    Mapping mapping;
    bool is_transposed = false;  // With a mapping: the answer to Source::IsTransposed.
  };

  struct Object {
    ObjectInfo info;
    size_t base = 0;
    std::optional<std::string> bytes;  // If set, its contents in place of the base's.
  };

  // Starts as all of `source`, unchanged.
  explicit Derivation(SourcePtr source);

  // Removes a tensor from the list, and returns its place in the base. Throws Error (kNotFound).
  size_t Take(std::string_view name);

  void Add(std::string name, DType dtype, Dims shape, Mapping mapping, bool is_transposed = false);
  // `dtype` has whole bytes.
  void AddZeros(std::string name, DType dtype, Dims shape);

  // Adds a bytes object, or replaces the one of that name.
  void SetBytes(const std::string& name, std::string bytes);
  // Likewise for a value of any kind.
  void SetValue(const std::string& name, const Value& value);

  // An alias whose target is gone becomes a tensor. Throws Error (kInvalidArgument) if a name
  // stands twice.
  SourcePtr Finish() &&;

  SourcePtr base;
  std::vector<Tensor> tensors;
  std::vector<Object> objects;
  std::vector<std::string> left_out;
};

}  // namespace shardkeep
