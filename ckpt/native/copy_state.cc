#include "ckpt/native/copy_state.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

std::string FreeCopyName(const Catalog& catalog, const std::string& name, size_t number) {
  std::string copy = CopyName(name, number);
  if (std::ranges::binary_search(catalog.tensors, copy, {}, &TensorInfo::name)) {
    Fail(ErrorKind::kInvalidArgument,
         "tensor {} differs between ranks, and one of its copies would be stored as {}, which the "
         "state holds too. Give that tensor another name.",
         Quoted(name), Quoted(copy));
  }
  return copy;
}

}  // namespace

StateDict WithCopiesApart(const StateDict& state, std::span<const TypedPiece> pieces,
                          const Catalog& catalog, const CopyTable& copies, int rank) {
  StateDict apart;
  for (const auto& entry : state.tensors()) {
    const std::string& name = entry.first;
    const StateDict::Tensor& tensor = entry.second;
    TensorOptions options{.attributes = tensor.info.attributes,
                          .replicas = tensor.replicas,
                          .per_rank = tensor.per_rank,
                          .is_snapshot = tensor.is_snapshot};
    std::vector<Piece> own;
    for (const TypedPiece& typed : pieces.first(tensor.pieces.size())) {
      own.push_back(*typed.piece);
      if (typed.device != nullptr) options.device = state.device();
    }
    pieces = pieces.subspan(own.size());

    const auto differing = tensor.per_rank ? copies.tensors.end() : copies.tensors.find(name);
    if (differing == copies.tensors.end()) {
      apart.AddPieces(name, tensor.info.dtype, tensor.info.shape, std::move(own), options);
      continue;
    }
    options.replicas = Replicas::kTakeFirst;
    ForEachFurtherCopy(differing->second, [&](size_t number, const Box& box, const Runs& holders) {
      if (holders[0] != rank) return;
      Piece piece = *std::ranges::find(own, box, &Piece::box);
      piece.box = WholeBox(box.shape);
      apart.AddPieces(FreeCopyName(catalog, name, number), tensor.info.dtype, box.shape, {piece},
                      options);
    });
    apart.AddPieces(FreeCopyName(catalog, name, 0), tensor.info.dtype, tensor.info.shape,
                    std::move(own), options);
  }
  for (const auto& [name, declared] : state.aliases()) {
    const std::string target = catalog.tensors[catalog.IndexOf(name)].alias_of.value();
    if (copies.tensors.contains(target)) {
      apart.AddAlias(FreeCopyName(catalog, name, 0), CopyName(target, 0));
    } else {
      apart.AddAlias(name, target);
    }
  }
  return apart;
}

}  // namespace shardkeep
