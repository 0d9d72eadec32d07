// The samples that each task makes of a file of ids. All borrow `fs`, and throw Error, naming
// `options.path`, if there is not one sample.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "train/data/dataset.h"
#include "train/data/token_file.h"

namespace shardkeep::train {

// Of a file without records, cut into windows. `sentinels` are for kSourceToTarget.
std::shared_ptr<const Dataset> MakeWindows(TokenFile tokens, const DatasetOptions& options,
                                           std::vector<int32_t> sentinels, FileSystem& fs);

// Of a record for each protein, or two for each pair. What is too long is cropped.
std::shared_ptr<const Dataset> MakeRecords(TokenFile tokens, const DatasetOptions& options,
                                           const Context& context);

}  // namespace shardkeep::train
