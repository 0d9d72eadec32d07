#include "ckpt/native/copy_state.h"

#include <algorithm>
#include <map>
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

CopyState WithCopiesApart(const StateDict& state, std::span<const TypedPiece> pieces,
                          const Catalog& catalog, const CopyTable& copies, int rank) {
  StateDict apart;
  // The pieces as they were given, by their tensors' names in `apart`.
  std::map<std::string, std::vector<TypedPiece>> originals;
  for (const auto& entry : state.tensors()) {
    const std::string& name = entry.first;
    const StateDict::Tensor& tensor = entry.second;
    const std::span<const TypedPiece> typed = pieces.first(tensor.pieces.size());
    pieces = pieces.subspan(typed.size());
    TensorOptions options{.attributes = tensor.info.attributes,
                          .replicas = tensor.replicas,
                          .per_rank = tensor.per_rank,
                          .is_snapshot = tensor.is_snapshot,
                          .device = DeviceOf(typed) != nullptr ? state.device() : nullptr};
    std::vector<Piece> own;
    for (const TypedPiece& each : typed) own.push_back(*each.piece);

    std::string stored_name = name;
    const auto differing = tensor.per_rank ? copies.tensors.end() : copies.tensors.find(name);
    if (differing != copies.tensors.end()) {
      stored_name = FreeCopyName(catalog, name, 0);
      options.replicas = Replicas::kTakeFirst;
      ForEachFurtherCopy(differing->second, [&](size_t number, const Box& box,
                                                const Runs& holders) {
        if (holders[0] != rank) return;
        const size_t place = std::ranges::find(own, box, &Piece::box) - own.begin();
        const std::string copy = FreeCopyName(catalog, name, number);
        apart.AddPieces(copy, tensor.info.dtype, box.shape,
                        {{WholeBox(box.shape), own.at(place).data, own[place].strides}}, options);
        // A DigestTerm depends on the position of a box in its tensor, so the old one is wrong for
        // the copy.
        originals[copy].emplace_back(typed[place]).device_term.reset();
      });
    }
    apart.AddPieces(stored_name, tensor.info.dtype, tensor.info.shape, std::move(own), options);
    originals[stored_name].assign(typed.begin(), typed.end());
  }
  for (const auto& [name, declared] : state.aliases()) {
    const std::string target = catalog.tensors[catalog.IndexOf(name)].alias_of.value();
    if (copies.tensors.contains(target)) {
      apart.AddAlias(FreeCopyName(catalog, name, 0), CopyName(target, 0));
    } else {
      apart.AddAlias(name, target);
    }
  }

  CopyState result{std::move(apart)};
  for (const auto& [name, tensor] : result.state.tensors()) {
    for (size_t i = 0; i < tensor.pieces.size(); ++i) {
      result.pieces.emplace_back(originals[name][i]).piece = &tensor.pieces[i];
    }
  }
  return result;
}

}  // namespace shardkeep
