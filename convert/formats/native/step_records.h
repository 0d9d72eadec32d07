// Carries what a run has recorded with a step, such as its metric, through a conversion to the
// native format.
#pragma once

#include <string>

#include "ckpt/model/source.h"
#include "convert/convert.h"

namespace shardkeep {

// Returns the manifest's extensions for a conversion of `source` to `path`. They are empty unless
// `source` is native. They keep the step's metric and its run's rule for choosing the best step,
// unless `path` names another step than `source` was saved as. They mark the result as a part if
// the source is one, or if `options` filter it.
Attributes CarriedStepRecords(const Source& source, const std::string& path,
                              const ConvertOptions& options);

}  // namespace shardkeep
