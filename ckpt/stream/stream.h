// Reads the tensors and objects of a Source in chunks, in bounded memory.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/model/source.h"
#include "ckpt/stream/budget.h"
#include "ckpt/stream/tile_batches.h"

namespace shardkeep {

// A request for disjoint boxes of `Source::tensors()[tensor]`.
struct StreamRequest {
  size_t tensor = 0;
  std::vector<Box> boxes;
};

// A part of `requests[request].boxes[box]`, at `position` among its row-major bytes.
struct StreamChunk {
  size_t request = 0;
  size_t box = 0;
  int64_t position = 0;
  ByteSpan data;
};

struct StreamOptions {
  // With kAny, a source of many files is read in the order of its files, so a sink that writes must
  // use SegmentWriter::LimitBuffers. With kWithinEach, a request must have one box, and its chunks
  // come in order, one at a time.
  StreamOrder order = StreamOrder::kAny;
  bool bypass_cache = false;
};

// Reads the boxes in bounded memory, and gives each byte to `sink` once, on several threads. All
// boxes of a tensor advance together, so that its stored rows are read once however they are being
// cut.
void Stream(const Source& source, std::span<const StreamRequest> requests,
            const StreamBudget& budget, const std::function<void(const StreamChunk&)>& sink,
            const StreamOptions& options = {});

StreamRequest WholeTensor(const Source& source, size_t tensor);

// ReadBox returns the row-major bytes of `box`, and ReadFlat those of its elements `range`. Both
// are meant for small reads.
std::string ReadBox(const Source& source, size_t tensor, const Box& box);
std::string ReadFlat(const Source& source, size_t tensor, const Box& box, Range range,
                     const ReadOptions& options = {});

// Gives `sink` the stored form of an object, in order.
void StreamObject(const Source& source, size_t object,
                  const std::function<void(int64_t offset, ByteSpan data)>& sink);

}  // namespace shardkeep
