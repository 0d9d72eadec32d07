#include "python/bindings/digests.h"

#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "ckpt/device/device_piece.h"
#include "ckpt/device/double_buffer.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/digest/digest_term.h"
#include "ckpt/digest/fingerprint.h"
#include "python/bindings/calls.h"
#include "python/bindings/state.h"

namespace shardkeep::python {
namespace {

// This rank's share of one tensor's digest. It has the tensor's name, the offsets and shapes of the
// boxes that this rank holds, their term, and the digest of as many zeros as the tensor has bytes.
// The XOR of that digest with the terms of all distinct boxes is the tensor's digest.
using Share = std::tuple<std::string, std::vector<Dims>, uint64_t, uint64_t>;

// Returns the DigestTerm of `piece`, whose bytes it streams from `device` to the host.
uint64_t StreamedTermOf(DeviceMemory& device, const TensorInfo& tensor, const Piece& piece) {
  const int64_t size_bytes = ByteCount(tensor.dtype, ElementCount(piece.box.shape));
  const int64_t turn_bytes = std::min(size_bytes, 4 * kMiB);
  const int64_t turns = CeilDiv(size_bytes, turn_bytes);
  const auto bytes_of = [&](int64_t turn) {
    return Range{turn * turn_bytes, std::min(size_bytes, (turn + 1) * turn_bytes)};
  };
  DoubleBuffer buffers(device, turn_bytes);
  const auto fetch = [&](int64_t turn) {
    const DeviceCopy copy = DeviceCopyOf(tensor.dtype, piece, bytes_of(turn), buffers.Await(turn));
    buffers.Start(turn, DeviceMemory::Direction::kToHost, {&copy, 1});
  };
  DigestTerm term(tensor, piece.box);
  fetch(0);
  for (int64_t turn = 0; turn < turns; ++turn) {
    if (turn + 1 < turns) fetch(turn + 1);
    term.Add(bytes_of(turn).begin, ByteSpan(buffers.Await(turn), bytes_of(turn).size()));
  }
  return term.value();
}

std::vector<Share> DigestShares(const State& state) {
  std::vector<Share> shares;
  Released([&] {
    if (state.device) state.device->OrderAfterCaller();
    for (const auto& [name, tensor] : state.dict.tensors()) {
      std::vector<Dims> boxes;
      uint64_t term = 0;
      for (size_t i = 0; i < tensor.pieces.size(); ++i) {
        const Piece& piece = tensor.pieces[i];
        boxes.insert(boxes.end(), {piece.box.offset, piece.box.shape});
        term ^= tensor.is_on_device[i] ? StreamedTermOf(*state.device, tensor.info, piece)
                                       : DigestTermOf(tensor.info, piece);
      }
      shares.emplace_back(name, boxes, term, CrcFromRemainder(0, tensor.info.size_bytes()));
    }
  });
  return shares;
}

// Returns the fingerprint of each piece of the tensor `name`, which is computed where the piece is.
std::vector<uint64_t> Fingerprints(const State& state, const std::string& name) {
  const StateDict::Tensor& tensor = state.dict.tensors().at(name);
  std::vector<uint64_t> fingerprints(tensor.pieces.size());
  Released([&] {
    if (state.device) state.device->OrderAfterCaller();
    for (size_t i = 0; i < tensor.pieces.size(); ++i) {
      if (tensor.is_on_device[i]) {
        const DeviceDigest box = DeviceDigestOf(tensor.info, tensor.pieces[i]);
        state.device->StartDigests({&box, 1}, {&fingerprints[i], 1})->Wait();
      } else {
        fingerprints[i] = FingerprintOf(tensor.info.dtype, tensor.pieces[i]);
      }
    }
  });
  return fingerprints;
}

}  // namespace

void BindDigests(nb::module_& module) {
  module.def("digest_shares", DigestShares);
  module.def("fingerprints", Fingerprints);
  const std::span<const uint64_t> keys = FingerprintKeys();
  module.attr("fingerprint_keys") = nb::bytes(keys.data(), keys.size_bytes());
}

}  // namespace shardkeep::python
