#pragma once

#include <span>

#include "ckpt/io/transfer_reader.h"
#include "convert/containers/stored/file_set.h"

namespace shardkeep {

// Reads arrays however they are strided, in the order in which they are stored, and applies what
// they have yet to have done to them. `reader` numbers its files as the records do their streams.
void ReadArrays(TransferReader& reader, std::span<const ArrayRead> reads,
                const ReadOptions& options);

}  // namespace shardkeep
