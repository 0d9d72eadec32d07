// The record of replicas that differed between ranks, of which a save has kept each distinct copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/box.h"
#include "ckpt/model/runs.h"

namespace shardkeep {

// Each element lists, in ascending order, the ranks that held one distinct copy. The copy of the
// lowest rank comes first.
using CopyHolders = std::vector<Runs>;

// Returns the place in `holders` of the copy that `rank` held, if it held one.
std::optional<size_t> CopyHeldBy(const CopyHolders& holders, int rank);

// A box of a tensor whose replicas differed.
struct DifferingBox {
  Box box;
  CopyHolders holders;

  bool operator==(const DifferingBox&) const = default;
};

// A name in this table is not stored itself. `CopyName(name, 0)` is the whole tensor or object as
// its lowest holders had it. The other copies are numbered from 1, box by box and in the order of
// their holders, and each has the shape of its box.
struct CopyTable {
  int64_t rank_count = 0;  // The number of ranks that saved.
  std::map<std::string, std::vector<DifferingBox>> tensors;
  std::map<std::string, CopyHolders> objects;
  // Each element sums the LayoutTerms of all ranks' boxes of one tensor of the checkpoint. A tensor
  // that ranks hold whole fits any layout, so only sharded tensors can show that the layout has
  // changed.
  std::vector<uint64_t> layout;

  bool empty() const { return tensors.empty() && objects.empty(); }

  // Returns the names of the tensors, and then those of the objects.
  std::vector<std::string> Names() const;
};

// Returns a hash of the fact that `rank` holds `box` of a tensor of this shape, or 0 if the box is
// the whole tensor. docs/format.md defines it.
uint64_t LayoutTerm(int rank, const Box& box, const Dims& shape);

// Returns the name under which a copy is stored, such as "norm.weight@copy1".
std::string CopyName(std::string_view name, size_t number);

// Returns "norm.weight" for "norm.weight@copy1". Any other name stays as it is.
std::string_view WithoutCopyNumber(std::string_view stored);

// Returns whether `stored` has the form of a copy's name with a number above 0.
bool IsFurtherCopyName(std::string_view stored);

// Calls `visit(number, box, holders)` for each copy of a tensor but the first of each box.
template <typename Visitor>
void ForEachFurtherCopy(const std::vector<DifferingBox>& boxes, Visitor visit) {
  size_t number = 0;
  for (const auto& [box, holders] : boxes) {
    for (size_t copy = 1; copy < holders.size(); ++copy) visit(++number, box, holders[copy]);
  }
}

std::string EncodeCopyTable(const CopyTable& table);

// Throws Error (kCorrupt) for bytes that are no table, or whose lists of ranks are not valid.
CopyTable DecodeCopyTable(std::string_view bytes);

}  // namespace shardkeep
