#include "python/bindings/digests.h"

#include <nanobind/stl/tuple.h>

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "ckpt/digest/crc64.h"
#include "ckpt/digest/digest_term.h"
#include "python/bindings/calls.h"
#include "python/bindings/state.h"

namespace shardkeep::python {
namespace {

// This rank's share of one tensor's digest. It has the tensor's name, the offsets and shapes of the
// boxes that this rank holds, their term, and the digest of as many zeros as the tensor has bytes.
// The XOR of that digest with the terms of all distinct boxes is the tensor's digest.
using Share = std::tuple<std::string, std::vector<Dims>, uint64_t, uint64_t>;

std::vector<Share> DigestShares(const State& state) {
  std::vector<Share> shares;
  Released([&] {
    for (const auto& [name, tensor] : state.dict.tensors()) {
      std::vector<Dims> boxes;
      uint64_t term = 0;
      for (const Piece& piece : tensor.pieces) {
        boxes.insert(boxes.end(), {piece.box.offset, piece.box.shape});
        term ^= DigestTermOf(tensor.info, piece);
      }
      shares.emplace_back(name, boxes, term, CrcFromRemainder(0, tensor.info.size_bytes()));
    }
  });
  return shares;
}

}  // namespace

void BindDigests(nb::module_& module) { module.def("digest_shares", DigestShares); }

}  // namespace shardkeep::python
