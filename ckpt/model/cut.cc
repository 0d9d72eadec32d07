#include "ckpt/model/cut.h"

namespace shardkeep {
namespace {

void VisitGrid(const std::vector<Runs>& grid, const Box& within, size_t dim, int64_t cell,
               Box& piece, const Cut::Visitor& visit) {
  if (dim == grid.size()) {
    visit(cell, piece);
    return;
  }
  const Runs& bounds = grid[dim];
  const int64_t last = bounds.Floor(within.offset[dim] + within.shape[dim] - 1);
  for (int64_t i = bounds.Floor(within.offset[dim]); i <= last; ++i) {
    piece.offset[dim] = bounds[i];
    piece.shape[dim] = bounds[i + 1] - bounds[i];
    VisitGrid(grid, within, dim + 1, cell * (bounds.size() - 1) + i, piece, visit);
  }
}

void VisitRegion(const Cut::Region& region, const Box& within, int64_t first_cell,
                 const Cut::Visitor& visit) {
  const std::optional<Box> common = Intersect(region.box, within);
  if (!common) return;
  Dims corner = common->offset;
  for (size_t d = 0; d < corner.size(); ++d) corner[d] += common->shape[d] - 1;
  const int64_t last = region.bounds.Floor(FlatIndex(region.box, corner));
  for (int64_t i = region.bounds.Floor(FlatIndex(region.box, common->offset)); i <= last; ++i) {
    for (const Box& piece : FlatRangeBoxes(region.box, {region.bounds[i], region.bounds[i + 1]})) {
      if (Intersect(piece, within)) visit(first_cell + i, piece);
    }
  }
}

}  // namespace

int64_t Cut::CellCount() const {
  int64_t count = is_grid ? 1 : 0;
  for (const Runs& bounds : grid) count *= bounds.size() - 1;
  for (const Region& region : regions) count += region.bounds.size() - 1;
  return count;
}

int64_t Cut::PieceCount() const {
  if (is_grid) return CellCount();
  int64_t count = 0;
  for (const Region& region : regions) {
    VisitRegion(region, region.box, 0, [&](int64_t, const Box&) { ++count; });
  }
  return count;
}

void Cut::ForEachPiece(const Box& within, const Visitor& visit) const {
  if (ElementCount(within.shape) == 0) return;
  if (is_grid) {
    Box piece = within;
    VisitGrid(grid, within, 0, 0, piece, visit);
  }
  int64_t first_cell = 0;
  for (const Region& region : regions) {
    VisitRegion(region, within, first_cell, visit);
    first_cell += region.bounds.size() - 1;
  }
}

}  // namespace shardkeep
