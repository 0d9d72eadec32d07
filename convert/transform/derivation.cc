#include "convert/transform/derivation.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "ckpt/model/value_codec.h"

namespace shardkeep {
namespace {

class DerivedSource final : public Source {
 public:
  DerivedSource(Contents contents, Derivation derivation)
      : Source(std::move(contents)), derivation_(std::move(derivation)) {}

  std::vector<PiecePlace> PlacesOf(size_t tensor) const override {
    const Derivation::Tensor& derived = derivation_.tensors[tensor];
    return derived.mapping ? std::vector<PiecePlace>() : derivation_.base->PlacesOf(derived.base);
  }

  bool IsTransposed(size_t tensor) const override {
    const Derivation::Tensor& derived = derivation_.tensors[tensor];
    return derived.mapping ? derived.is_transposed : derivation_.base->IsTransposed(derived.base);
  }

 private:
  void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const override {
    std::vector<TensorRead> base_reads;
    for (const auto& [number, piece] : reads) {
      const Derivation::Tensor& tensor = derivation_.tensors[number];
      if (tensor.mapping) {
        tensor.mapping(piece, base_reads);
      } else {
        base_reads.push_back({tensor.base, piece});
      }
    }
    derivation_.base->Read(base_reads, options);
  }

  void DoReadObject(size_t number, int64_t offset, MutableByteSpan out) const override {
    const Derivation::Object& object = derivation_.objects[number];
    if (object.bytes) {
      std::memcpy(out.data(), object.bytes->data() + offset, out.size());
    } else {
      derivation_.base->ReadObjectBytes(object.base, offset, out);
    }
  }

  // The tensors and objects of this derivation are in the same order as in `contents()`.
  Derivation derivation_;
};

void RelinkAliases(const Source& base, std::vector<Derivation::Tensor>& tensors) {
  std::map<size_t, std::string> new_names;
  for (const Derivation::Tensor& tensor : tensors) {
    if (!tensor.mapping && !tensor.info.alias_of) new_names.emplace(tensor.base, tensor.info.name);
  }
  for (Derivation::Tensor& tensor : tensors) {
    std::optional<std::string>& target = tensor.info.alias_of;
    if (!target) continue;
    const auto [known, is_first] = new_names.emplace(base.TensorIndex(*target), tensor.info.name);
    target = is_first ? std::nullopt : std::optional(known->second);
  }
}

void FillWithZeros(const Piece& piece, DType dtype, size_t dim, std::byte* data) {
  const Dims& shape = piece.box.shape;
  if (dim == shape.size()) {
    std::memset(data, 0, ByteCount(dtype, 1));
  } else if (dim + 1 == shape.size() && piece.strides[dim] == 1) {
    std::memset(data, 0, ByteCount(dtype, shape[dim]));
  } else {
    for (int64_t i = 0; i < shape[dim]; ++i)
      FillWithZeros(piece, dtype, dim + 1, data + i * piece.strides[dim] * ByteCount(dtype, 1));
  }
}

}  // namespace

Derivation::Derivation(SourcePtr source)
    : base(std::move(source)), left_out(base->contents().left_out) {
  for (size_t i = 0; i < base->tensors().size(); ++i)
    tensors.push_back({base->tensors()[i], i, {}});
  for (size_t i = 0; i < base->objects().size(); ++i)
    objects.push_back({base->objects()[i], i, {}});
}

size_t Derivation::Take(std::string_view name) {
  const size_t index = base->TensorIndex(name);
  std::erase_if(tensors,
                [&](const Tensor& tensor) { return !tensor.mapping && tensor.base == index; });
  return index;
}

void Derivation::Add(std::string name, DType dtype, Dims shape, Mapping mapping,
                     bool is_transposed) {
  tensors.push_back(
      {{std::move(name), dtype, std::move(shape)}, 0, std::move(mapping), is_transposed});
}

void Derivation::AddZeros(std::string name, DType dtype, Dims shape) {
  Add(std::move(name), dtype, std::move(shape),
      [dtype](const Piece& wanted, std::vector<TensorRead>&) {
        FillWithZeros(wanted, dtype, 0, static_cast<std::byte*>(wanted.data));
      });
}

void Derivation::SetBytes(const std::string& name, std::string bytes) {
  std::erase_if(objects, [&](const Object& object) { return object.info.name == name; });
  const ObjectInfo info{name, true, std::ssize(bytes)};
  objects.push_back({info, 0, std::move(bytes)});
}

void Derivation::SetValue(const std::string& name, const Value& value) {
  const bool is_bytes = value.kind() == Value::Kind::kBytes;
  SetBytes(name, is_bytes ? value.AsBytes() : EncodeValue(value));
  objects.back().info.is_bytes = is_bytes;
}

SourcePtr Derivation::Finish() && {
  const auto by_name = [](const auto& a, const auto& b) { return a.info.name < b.info.name; };
  std::ranges::sort(tensors, by_name);
  std::ranges::sort(objects, by_name);
  RelinkAliases(*base, tensors);

  Contents contents = base->contents();
  contents.tensors.clear();
  contents.objects.clear();
  contents.left_out = std::move(left_out);
  for (Tensor& tensor : tensors) {
    CheckTensor(tensor.info);
    contents.tensors.push_back(std::move(tensor.info));
  }
  for (Object& object : objects) contents.objects.push_back(std::move(object.info));
  return std::make_shared<DerivedSource>(std::move(contents), std::move(*this));
}

}  // namespace shardkeep
