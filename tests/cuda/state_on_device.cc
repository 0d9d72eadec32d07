#include "tests/cuda/state_on_device.h"

#include <utility>

namespace shardkeep::testing {

StateOnDevice::StateOnDevice(train::Device& device, const StateDict& host, TensorOptions options)
    : device_(device) {
  for (const auto& [name, tensor] : host.tensors()) {
    std::vector<Piece> pieces = tensor.pieces;
    const DType dtype = tensor.info.dtype;
    options.device = name.starts_with("host") ? nullptr : device.memory();
    for (Piece& piece : pieces) {
      if (!options.device) break;
      Range elements = {0, 1};
      for (size_t d = 0; d < piece.strides.size(); ++d) {
        (piece.strides[d] < 0 ? elements.begin : elements.end) +=
            (piece.box.shape[d] - 1) * piece.strides[d];
      }
      const int64_t before = ByteCount(dtype, -elements.begin);
      const int64_t size = ByteCount(dtype, elements.size());
      const Span span = {static_cast<std::byte*>(piece.data) - before,
                         train::Matrix::Dense(device.Allocate(size), DType::kU8, 1, size)};
      spans_.push_back(span);
      device.Upload(span.host, span.bytes);
      piece.data = static_cast<std::byte*>(span.bytes.data) + before;
    }
    dict.AddPieces(name, dtype, tensor.info.shape, std::move(pieces), options);
  }
}

StateOnDevice::~StateOnDevice() {
  for (const Span& span : spans_) device_.Free(span.bytes.data, span.bytes.size());
}

void StateOnDevice::CopyBack() {
  for (const Span& span : spans_) device_.WaitFor(device_.Download(span.bytes, span.host));
}

void StateOnDevice::Zero() {
  for (const Span& span : spans_) device_.ops().Zero(span.bytes);
  device_.WaitFor(device_.Download({}, nullptr));
}

}  // namespace shardkeep::testing
