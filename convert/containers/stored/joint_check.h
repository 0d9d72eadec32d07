// Checks the CRC-32s of records that several ranks have each read a part of.
#pragma once

#include "ckpt/dist/group.h"
#include "convert/containers/stored/file_set.h"

namespace shardkeep {

// Checks each record of `files` that some rank has read in part. The ranks combine the CRCs of
// their parts, and divide among them the bytes that none has read. Throws Error (kCorrupt) on all
// ranks if a record is damaged. Afterwards those records count as unread. All ranks must call this
// together, with the same files and no read under way.
void CheckRecordsTogether(const FileSet& files, const ReadOptions& options, const Group& group);

}  // namespace shardkeep
