// Plans the files of a conversion, and derives from the format's traits what gets lost.
#pragma once

#include "convert/convert.h"
#include "convert/formats/driver.h"

namespace shardkeep {

// Asks the driver of `format` to lay out the files of `request`. Fills in the contents and the
// files of `report`, without what the format cannot hold, and tells the user of each such loss.
ExportPlan PlanExport(Format format, const ExportRequest& request, ConvertReport& report);

}  // namespace shardkeep
