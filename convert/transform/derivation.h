// The means by which transforms and translations build one Source over another.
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
  // Fills the `wanted` piece of a derived tensor, usually by adding reads of the base's tensors to
  // `base_reads`.
  using Mapping = std::function<void(const Piece& wanted, std::vector<TensorRead>& base_reads)>;

  struct Tensor {
    TensorInfo info;
    // The index of the base's tensor that this is, perhaps renamed. It is not used if there is a
    // mapping.
    size_t base = 0;
    Mapping mapping;
    // What Source::IsTransposed returns for this tensor, if it has a mapping.
    bool is_transposed = false;
  };

  struct Object {
    ObjectInfo info;
    size_t base = 0;
    // If set, these are the object's contents, and `base` is not used.
    std::optional<std::string> bytes;
  };

  // Starts with all tensors and objects of `source`, unchanged.
  explicit Derivation(SourcePtr source);

  // Removes the base's tensor `name` from `tensors`, and returns its index in the base. Throws
  // Error (kNotFound) if the base has no such tensor.
  size_t Take(std::string_view name);

  // Adds a tensor whose elements `mapping` supplies.
  void Add(std::string name, DType dtype, Dims shape, Mapping mapping, bool is_transposed = false);
  // Adds a tensor that is all zeros. An element of `dtype` must have whole bytes.
  void AddZeros(std::string name, DType dtype, Dims shape);

  // Adds a bytes object, or replaces the one of that name.
  void SetBytes(const std::string& name, std::string bytes);
  // Adds an object with a value of any kind, or replaces the one of that name.
  void SetValue(const std::string& name, const Value& value);

  // Returns the derived Source. An alias whose target is gone becomes a tensor of its own. Throws
  // Error (kInvalidArgument) if a name occurs twice.
  SourcePtr Finish() &&;

  SourcePtr base;
  std::vector<Tensor> tensors;
  std::vector<Object> objects;
  std::vector<std::string> left_out;
};

}  // namespace shardkeep
