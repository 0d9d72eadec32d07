#include "ckpt/plan/owners.h"

#include <algorithm>
#include <map>
#include <utility>

namespace shardkeep {
namespace {

using Cell = Holdings::Cell;

int Holder(const Cell& cell, size_t choice) {
  return cell.ranks[choice < cell.ranks.size() ? choice : choice % cell.ranks.size()];
}

// Returns the largest cell that has replicas, or null if none has. That cell represents the tensor
// when balancing.
const Cell* LeadingReplica(const Holdings& holdings) {
  const Cell* leading = nullptr;
  for (const Cell& cell : holdings.cells) {
    if (cell.ranks.size() > 1 && (leading == nullptr || cell.elements > leading->elements)) {
      leading = &cell;
    }
  }
  return leading;
}

// Returns, for each request, which of its cells' holders writes it. Adds the sizes to each rank's
// entry in `bytes`.
std::vector<size_t> Balance(std::span<const OwnerRequest> requests, std::vector<int64_t>& bytes) {
  const auto size_of = [&](size_t i, const Cell& cell) {
    return cell.elements * requests[i].bits_per_element / 8;
  };
  std::vector<size_t> choices(requests.size(), 0);
  const auto assign = [&](const Holdings& holdings, size_t choice, int64_t bits_per_element) {
    for (const Cell& cell : holdings.cells) {
      bytes[Holder(cell, choice)] += cell.elements * bits_per_element / 8;
    }
  };

  // Tensors that leave no choice of writer are assigned first, in one pass for all that are cut
  // alike.
  struct Shared {
    const Cell* leading = nullptr;
    int64_t fixed_bits = 0;
  };
  std::map<const Holdings*, Shared> shared;
  std::vector<std::pair<size_t, const Cell*>> open;
  for (size_t i = 0; i < requests.size(); ++i) {
    const auto [entry, is_new] = shared.try_emplace(requests[i].holdings);
    if (is_new) entry->second.leading = LeadingReplica(*requests[i].holdings);
    if (entry->second.leading == nullptr || requests[i].lowest_rank_writes) {
      entry->second.fixed_bits += requests[i].bits_per_element;
    } else {
      open.emplace_back(i, entry->second.leading);
    }
  }
  for (const auto& [holdings, sums] : shared) assign(*holdings, 0, sums.fixed_bits);

  // The other tensors follow, from large to small.
  std::ranges::stable_sort(open, std::greater(),
                           [&](const auto& entry) { return size_of(entry.first, *entry.second); });
  for (const auto& [i, leading] : open) {
    choices[i] =
        std::ranges::min_element(leading->ranks, {}, [&](int rank) { return bytes[rank]; }) -
        leading->ranks.begin();
    assign(*requests[i].holdings, choices[i], requests[i].bits_per_element);
  }
  return choices;
}

}  // namespace

Owners ChooseOwners(std::span<const OwnerRequest> requests, int rank_count) {
  std::vector<int64_t> bytes(rank_count, 0);
  const std::vector<size_t> choices = Balance(requests, bytes);

  Owners owners;
  std::vector<int64_t> file_of(rank_count);
  for (int rank = 0; rank < rank_count; ++rank) {
    file_of[rank] = owners.file_ranks.size();
    if (bytes[rank] > 0) owners.file_ranks.Append(rank);
  }
  std::map<std::pair<const Holdings*, size_t>, std::shared_ptr<const Runs>> tables;
  for (size_t i = 0; i < requests.size(); ++i) {
    std::shared_ptr<const Runs>& table = tables[{requests[i].holdings, choices[i]}];
    if (!table) {
      Runs files;
      for (const Cell& cell : requests[i].holdings->cells) {
        files.Append(file_of[Holder(cell, choices[i])]);
      }
      table = std::make_shared<const Runs>(std::move(files));
    }
    owners.files.push_back(table);
  }
  return owners;
}

}  // namespace shardkeep
