// Finds the memory and the placement of ordinary torch tensors and DTensors, at a small part of
// what the package's _arrays.locate costs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ckpt/model/tensor.h"
#include "python/bindings/address_trace.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

// All that describes a tensor but its address. A state has few distinct forms.
struct TensorForm {
  // A box of the whole tensor that the local array holds.
  struct Part {
    Box box;
    int64_t offset_bytes = 0;  // The distance of its first element from the array's first.

    bool operator==(const Part&) const = default;
  };

  size_t number = 0;  // A reader numbers its forms from 0.
  DType dtype = DType::kF32;
  Dims shape;  // The shape of the whole tensor.
  Dims local_shape;
  Dims strides;             // The local array's strides, in elements. They may be 0.
  std::vector<Part> parts;  // There is at least one, and none is empty.
  int64_t size_bytes = 0;   // The size of the local array.
  bool is_on_gpu = false;   // Otherwise it is on the host.
  nb::object in_python;     // The same as a Form of the package's _state/_tensors.py.

  // Returns the pieces of a tensor on the host whose local array begins at `data`.
  std::vector<Piece> PiecesAt(std::byte* data) const;
};

// This rank's share of one tensor.
struct LocalTensor {
  const TensorForm* form = nullptr;  // It lives as long as the reader.
  std::byte* data = nullptr;         // The address of the first element, which may be a GPU's.
  nb::object array;                  // The tensor itself, or a DTensor's local tensor.
  nb::object storage;  // This keeps `data` alive, even if the tensor is given other memory.
};

// Reads tensors through DLPack and Python's API, and so works with any version of torch. It asks
// the package about the first tensor of each form, so the rules of placement exist only there.
//
// Use a reader for one walk over a state, since it keeps device meshes alive. All of its methods
// need the GIL, and so does its destructor.
class TensorReader {
 public:
  // `trace` may be null. It must outlive the reader.
  explicit TensorReader(AddressTrace* trace = nullptr);
  ~TensorReader();

  // Returns whether the type of `value` is exactly Tensor, Parameter or DTensor.
  bool IsTensor(nb::handle value) {
    const Kind kind = KindOf(value);
    return kind == Kind::kPlain || kind == Kind::kDistributed;
  }

  // Returns `value` if it is exactly a Tensor or a Parameter, the local tensor if it is a DTensor
  // of one of those, and otherwise a null object.
  nb::object ArrayOf(nb::handle value);

  // Returns this rank's share of `value`, which may be any object. It returns nothing for all that
  // is unusual or wrong, which the caller leaves to the package: other types, empty shares, freed
  // memory, pending conjugations and negations, 4-bit values, and devices other than the host and
  // the GPUs of torch.cuda.
  std::optional<LocalTensor> Read(nb::handle value);

 private:
  // The package's `reader_kind` returns these numbers.
  enum class Kind : uint8_t { kOther, kPlain, kDistributed, kReplicate, kShard, kStridedShard };
  struct Torch;
  using Signature = std::vector<int64_t>;
  struct SignatureHash {
    size_t operator()(const Signature& signature) const;
  };

  Kind KindOf(nb::handle value);
  // These two append to `signature_`, and return false for what is unusual.
  bool ReadArray(LocalTensor& tensor);
  bool ReadSpec(nb::handle distributed);
  std::unique_ptr<TensorForm> MakeForm(nb::handle value);

  void Note(const void* address) const {
    if (trace_ != nullptr) trace_->Note(address);
  }
  // Notes an object of one of torch's classes, and the C++ object that it wraps.
  void NoteWrapper(nb::handle object) const;

  AddressTrace* trace_;
  std::unique_ptr<Torch> torch_;  // It is null until a tensor is met.
  std::vector<std::pair<nb::object, Kind>> kinds_;
  std::vector<nb::object> meshes_;  // Signatures have their addresses.
  // Everything about the current tensor that its form depends on.
  Signature signature_;
  // The form is null for a signature that is left to the package.
  std::unordered_map<Signature, std::unique_ptr<TensorForm>, SignatureHash> forms_;
  size_t form_count_ = 0;
};

}  // namespace shardkeep::python
