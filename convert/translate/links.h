// Tensors made of the rows of others. One description serves both directions, and each weight's
// optimizer state too.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "convert/model/slots.h"
#include "convert/transform/derivation.h"

namespace shardkeep {

// Rows of one matrix or vector that are rows of another.
struct Link {
  struct End {
    std::string name;
    Dims shape;                  // Of the whole tensor.
    Dims index;                  // Of the matrix, in the leading dimensions.
    bool is_transposed = false;  // Its rows are stored as columns.
  };

  struct Band {
    int64_t from_row = 0;
    int64_t to_row = 0;
    int64_t rows = 0;
    bool repeats = false;  // All are copies of one row: padding, which has no way back.
  };

  End from;
  End to;
  std::shared_ptr<const std::vector<Band>> bands;  // Layers share them.
};

std::vector<Link> Reversed(std::vector<Link> links);

using SlotNamer = std::function<std::string(Slot, std::string_view)>;

// Adds the tensors at the far ends of `links`, which must cover them, for each slot of `table` that
// has their parts. Throws Error (kInvalidArgument) if it has only some, or they have other shapes.
void AddLinked(const std::vector<Link>& links, const SlotTable& table, const SlotNamer& namer,
               Derivation& derivation);

}  // namespace shardkeep
