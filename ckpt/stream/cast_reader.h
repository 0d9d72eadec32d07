#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "ckpt/memory/buffer_pool.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// As Source::Read, into memory that has `dtypes`, one for each read. Each is the stored dtype, or
// both are castable. `on_overflow` hears, from any thread, of the reads in which a finite value
// has become infinite.
void ReadCasting(const Source& source, std::span<const TensorRead> reads,
                 std::span<const DType> dtypes, const ReadOptions& options, BufferPool& buffers,
                 const std::function<void(size_t read)>& on_overflow);

}  // namespace shardkeep
