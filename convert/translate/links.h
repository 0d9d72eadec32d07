// Builds tensors from the rows of other tensors. One list of links serves both directions of a
// translation, and each weight's optimizer state too.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "convert/model/slots.h"
#include "convert/transform/derivation.h"

namespace shardkeep {

// Says which rows of the matrix or vector `from` become which rows of `to`.
struct Link {
  struct End {
    std::string name;
    Dims shape;  // The shape of the whole tensor.
    Dims index;  // The matrix's position in the leading dimensions, if the tensor stacks several.
    bool is_transposed = false;  // If true, the matrix's rows are stored as columns.
  };

  // A range of consecutive rows that stay together.
  struct Band {
    int64_t from_row = 0;
    int64_t to_row = 0;
    int64_t rows = 0;
    // If true, all rows are copies of the one at `from_row`. That is padding, which Reversed drops.
    bool repeats = false;
  };

  End from;
  End to;
  // The ranges of rows that are linked. The links of all layers share one list.
  std::shared_ptr<const std::vector<Band>> bands;
};

// Returns `links` for the opposite direction, without their padding.
std::vector<Link> Reversed(std::vector<Link> links);

// Returns the name of the tensor in a slot, given the name of its weight.
using SlotNamer = std::function<std::string(Slot, std::string_view)>;

// Adds to `derivation` the tensors in which `links` end, for each slot of `table` that has the
// tensors in which they start. The links must cover the new tensors, and `namer` names them. Throws
// Error (kInvalidArgument) if a slot has only some of a tensor's parts, or if they have the wrong
// shapes or differ in dtype. Throws kUnsupported unless they are floats of 16 bits or more.
void AddLinked(const std::vector<Link>& links, const SlotTable& table, const SlotNamer& namer,
               Derivation& derivation);

}  // namespace shardkeep
