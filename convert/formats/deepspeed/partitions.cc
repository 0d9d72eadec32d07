#include "convert/formats/deepspeed/partitions.h"

#include <algorithm>
#include <iterator>
#include <memory>

namespace shardkeep::deepspeed {
namespace {

// Returns the number of elements in one rank's buffer, padding included.
int64_t PartitionSize(const Group& group, Partitioning partitioning, int64_t ranks) {
  int64_t size = 0;
  for (const Parameter& parameter : group) {
    const int64_t count = ElementCount(parameter.shape);
    size +=
        partitioning == Partitioning::kByGroup ? count + parameter.padding : CeilDiv(count, ranks);
  }
  return partitioning == Partitioning::kByGroup ? 2 * CeilDiv(size, 2 * ranks) : size;
}

// Returns the chunks of a parameter with this `shape`, given `buffers` of `size` elements each. The
// parameter starts at `start`: in each buffer for kByParameter, and in all of them joined for
// kByGroup.
std::vector<Chunk> ChunksOf(const Dims& shape, Partitioning partitioning,
                            std::span<const StoredArray> buffers, int64_t size, int64_t start) {
  const int64_t count = ElementCount(shape);
  const bool by_group = partitioning == Partitioning::kByGroup;
  const int64_t piece = CeilDiv(count, std::ssize(buffers));
  std::vector<Chunk> chunks;
  for (int64_t done = 0; done < count;) {
    const int64_t from = by_group ? (start + done) % size : start;
    const int64_t end = std::min(count, done + (by_group ? size - from : piece));
    const StoredArray& buffer = buffers[by_group ? (start + done) / size : done / piece];
    std::ranges::move(FlatChunks(WholeBox(shape), {done, end}, buffer, from),
                      std::back_inserter(chunks));
    done = end;
  }
  return chunks;
}

}  // namespace

StoredTensor WholeOf(const StoredArray& array) {
  return {array.dtype, array.shape, [array] { return std::vector{WholeChunk(array)}; }};
}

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
  const auto kept =
      std::make_shared<const std::vector<StoredArray>>(buffers.begin(), buffers.end());
  for (const Parameter& parameter : group) {
    tensors.push_back({buffers[0].dtype, parameter.shape, [=, shape = parameter.shape] {
                         return ChunksOf(shape, partitioning, *kept, size, start);
                       }});
    const int64_t count = ElementCount(parameter.shape);
    start +=
        partitioning == Partitioning::kByGroup ? count + parameter.padding : CeilDiv(count, ranks);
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
