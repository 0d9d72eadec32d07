// Copies StoredArrays from their files into memory. FileSet::Read is built on this.
#pragma once

#include <span>

#include "ckpt/io/transfer_reader.h"
#include "convert/containers/stored/file_set.h"

namespace shardkeep {

// Fills the memory of each of `reads`. It reads an array of any strides in the order in which it is
// stored, and then swaps, negates or conjugates the elements as the array's flags say. `reader`
// must number its files as Record::stream() does.
void ReadArrays(TransferReader& reader, std::span<const ArrayRead> reads,
                const ReadOptions& options);

}  // namespace shardkeep
