// Chooses which of the ranks that hold a replica writes it.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ckpt/model/runs.h"
#include "ckpt/plan/holdings.h"

namespace shardkeep {

struct OwnerRequest {
  const Holdings* holdings = nullptr;
  int bits_per_element = 0;
  bool lowest_rank_writes = false;
};

struct Owners {
  // Each request has an entry, which gives the file of each of its cells.
  std::vector<std::shared_ptr<const Runs>> files;
  Runs file_ranks;  // The rank that writes each file. A rank with nothing to write gets no file.
};

// Picks a writer for every cell, balancing bytes. Each cell of a tensor goes to its n-th holder,
// with the same n modulo the number of holders. That keeps the tables regular, and lets many
// tensors share them.
Owners ChooseOwners(std::span<const OwnerRequest> requests, int rank_count);

}  // namespace shardkeep
