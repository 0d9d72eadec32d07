#include "convert/deepspeed/partitions.h"

#include <algorithm>
#include <utility>

namespace shardkeep::deepspeed {
namespace {

// The elements of a rank's buffer, padding included.
int64_t PartitionSize(const Group& group, Partitioning partitioning, int64_t ranks) {
  int64_t size = 0;
  for (const Parameter& parameter : group) {
    const int64_t count = ElementCount(parameter.shape);
    size +=
        partitioning == Partitioning::kByGroup ? count + parameter.padding : CeilDiv(count, ranks);
  }
  return partitioning == Partitioning::kByGroup ? 2 * CeilDiv(size, 2 * ranks) : size;
}

void Append(StoredTensor& tensor, Range elements, const StoredArray& buffer, int64_t from) {
  if (elements.begin >= elements.end) return;
  for (Chunk& chunk : FlatChunks(WholeBox(tensor.shape), elements, buffer, from))
    tensor.chunks.push_back(std::move(chunk));
}

}  // namespace

std::optional<size_t> FindMisfit(const Group& group, Partitioning partitioning,
                                 std::span<const StoredArray> buffers) {
  const int64_t size = PartitionSize(group, partitioning, std::ssize(buffers));
  int64_t remaining = 0;
  for (const Parameter& parameter : group)
    remaining += ElementCount(parameter.shape) + parameter.padding;
  for (size_t rank = 0; rank < buffers.size(); ++rank) {
    const StoredArray& buffer = buffers[rank];
    // Only stages 1 and 2 may have cut the padding off.
    const int64_t least = partitioning == Partitioning::kByGroup ? std::min(size, remaining) : size;
    if (buffer.dtype != buffers[0].dtype || buffer.shape.size() != 1 || buffer.shape[0] < least ||
        buffer.shape[0] > size) {
      return rank;
    }
    remaining -= least;
  }
  return std::nullopt;
}

std::vector<StoredTensor> JoinPartitions(const Group& group, Partitioning partitioning,
                                         std::span<const StoredArray> buffers) {
  const int64_t ranks = std::ssize(buffers);
  const int64_t size = std::max<int64_t>(PartitionSize(group, partitioning, ranks), 1);
  std::vector<StoredTensor> tensors;
  int64_t start = 0;
  for (const Parameter& parameter : group) {
    StoredTensor tensor{buffers[0].dtype, parameter.shape, {}};
    const int64_t count = ElementCount(parameter.shape);
    if (partitioning == Partitioning::kByGroup) {
      for (int64_t done = 0; done < count;) {
        const int64_t from = (start + done) % size;
        const int64_t end = std::min(count, done + size - from);
        Append(tensor, {done, end}, buffers[(start + done) / size], from);
        done = end;
      }
      start += count + parameter.padding;
    } else {
      const int64_t piece = CeilDiv(count, ranks);
      for (int64_t rank = 0; rank < ranks; ++rank)
        Append(tensor, {rank * piece, std::min(count, (rank + 1) * piece)}, buffers[rank], start);
      start += piece;
    }
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

std::vector<std::vector<std::string>> NamesOf(const std::vector<Group>& groups) {
  std::vector<std::vector<std::string>> names;
  for (const Group& group : groups) {
    names.emplace_back();
    for (const Parameter& parameter : group) names.back().push_back(parameter.name);
  }
  return names;
}

}  // namespace shardkeep::deepspeed
