// Reads tensors into memory of another floating-point dtype.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "ckpt/memory/buffer_pool.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Casts the contiguous elements at `from` into the strided piece `to`. Returns whether a finite
// value became infinite.
bool CastInto(DType from_dtype, const std::byte* from, DType to_dtype, const Piece& to);

// Reads as Source::Read does, into memory that has `dtypes`, one for each of `reads`. Each must be
// the stored dtype, or both must be castable. It calls `on_overflow`, from any thread, with the
// index of each read in which a finite value has become infinite, possibly several times for one
// read.
void ReadCasting(const Source& source, std::span<const TensorRead> reads,
                 std::span<const DType> dtypes, const ReadOptions& options, BufferPool& buffers,
                 const std::function<void(size_t read)>& on_overflow);

}  // namespace shardkeep
