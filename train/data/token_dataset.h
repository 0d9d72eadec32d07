#pragma once

#include <memory>

#include "train/data/dataset.h"
#include "train/data/token_file.h"

namespace shardkeep::train {

// Cuts `tokens` into samples, as OpenDataset describes. Borrows `fs`. Not collective.
std::shared_ptr<const Dataset> MakeTokenDataset(TokenFile tokens, const DatasetOptions& options,
                                                FileSystem& fs);

}  // namespace shardkeep::train
