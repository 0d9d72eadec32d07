#include "ckpt/native/format/hdf5_heap.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/base/fail.h"
#include "ckpt/model/limits.h"
#include "ckpt/native/format/hdf5_tree.h"

namespace shardkeep::hdf5 {
namespace {

constexpr int64_t kHeapHeaderBytes = 146;
constexpr int64_t kBlockHeaderBytes = 21;  // This is so in a heap with offsets of 32 bits.
constexpr int64_t kSmallestBlockBytes = 512;
constexpr int64_t kWidestRow = 32768;
// A heap ID gives the length of an object in a block in two bytes.
constexpr int64_t kLongestManagedBytes = 60 * kKiB;
// Escaping can triple a name, and each number of an offset has a separator and up to 17 digits.
static_assert(3 * kMaxNameBytes + 18 * kMaxDimensions + 16 < kLongestManagedBytes);

// A fractal heap keeps "managed" objects in a table of blocks, whose sizes double from row to row.
// We make the first row wide enough for all of them. "Huge" objects lie outside the blocks.
struct Heap {
  int offset_bits = 32;
  int64_t block_bytes = kSmallestBlockBytes;  // The size of the blocks in the first row.
  int64_t block_count = 0;
  int64_t root = kNoAddress;  // The address of the only block, or of the list of blocks.
  int64_t managed_count = 0;
  int64_t managed_bytes = 0;
  int64_t huge_count = 0;
  int64_t huge_bytes = 0;
  int64_t huge_tree = kNoAddress;

  int64_t width() const {
    return static_cast<int64_t>(std::bit_ceil(std::max<uint64_t>(4, block_count)));
  }
};

std::string HeaderOf(const Heap& heap) {
  constexpr int kBlocksHaveChecksums = 2;
  const bool has_row = heap.block_count > 1;
  const int64_t slots = has_row ? heap.width() : heap.block_count;
  const int64_t allocated_bytes = heap.block_count * heap.block_bytes;
  const int64_t free_bytes = slots * (heap.block_bytes - kBlockHeaderBytes) - heap.managed_bytes;
  // A program that adds to the heap needs the first blocks that are not direct to span a whole row.
  const int64_t largest_block_bytes = std::max(64 * kKiB, heap.width() * heap.block_bytes / 2);
  const int id_bytes = 1 + heap.offset_bits / 8 + 2;
  std::string out = "FRHP";
  Put<1, 2, 2, 1, 4>(out, 0, id_bytes, 0, kBlocksHaveChecksums, kLongestManagedBytes);
  Put<8, 8>(out, heap.huge_count, heap.huge_tree);  // The count is also the last ID in use.
  Put<8, 8>(out, free_bytes, kNoAddress);           // Nothing keeps track of the free space.
  Put<8, 8, 8>(out, slots * heap.block_bytes, allocated_bytes, has_row ? allocated_bytes : 0);
  Put<8, 8, 8>(out, heap.managed_count, heap.huge_bytes, heap.huge_count);
  Put<8, 8>(out, 0, 0);  // There are no "tiny" objects.
  Put<2, 8, 8, 2>(out, heap.width(), heap.block_bytes, largest_block_bytes, heap.offset_bits);
  Put<2, 8, 2>(out, 1, heap.root, has_row ? 1 : 0);
  Seal(out, 0);
  return out;
}

// Returns the offset in the heap of each of `links`, if each block has `block_bytes`.
std::vector<int64_t> PlaceInBlocks(std::span<const NamedMessage> links, int64_t block_bytes) {
  std::vector<int64_t> offsets;
  offsets.reserve(links.size());
  int64_t at = 0;
  int64_t block_end = 0;
  for (const NamedMessage& link : links) {
    if (at + std::ssize(link.message) > block_end) {
      at = block_end + kBlockHeaderBytes;
      block_end += block_bytes;
    }
    offsets.push_back(std::exchange(at, at + std::ssize(link.message)));
  }
  return offsets;
}

// Chooses the blocks of `heap`, and returns the offset of each link. The blocks are small, since a
// reader checks a whole block to look up one name.
std::vector<int64_t> ChooseBlocks(std::span<const NamedMessage> links, Heap& heap) {
  int64_t longest = 0;
  for (const NamedMessage& link : links) {
    longest = std::max(longest, std::ssize(link.message));
    heap.managed_bytes += std::ssize(link.message);
  }
  heap.managed_count = std::ssize(links);
  const int64_t least_bytes = std::max(longest + kBlockHeaderBytes,
                                       std::min(heap.managed_bytes + kBlockHeaderBytes, 4 * kKiB));
  while (heap.block_bytes < least_bytes) heap.block_bytes *= 2;
  for (; heap.block_bytes <= 64 * kKiB; heap.block_bytes *= 2) {
    std::vector<int64_t> offsets = PlaceInBlocks(links, heap.block_bytes);
    heap.block_count = offsets.back() / heap.block_bytes + 1;
    if (heap.block_count <= kWidestRow) return offsets;
  }
  Fail(ErrorKind::kUnsupported,
       "the names of {} datasets are too much for one HDF5 file. Use shorter names, or more files.",
       links.size());
}

// Returns the hash of each name with its place in `messages`, in the order of a tree of names.
std::vector<std::pair<uint32_t, size_t>> OrderByHash(std::span<const NamedMessage> messages) {
  std::vector<std::pair<uint32_t, size_t>> order;
  order.reserve(messages.size());
  for (const NamedMessage& each : messages) order.emplace_back(Hash(each.name), order.size());
  std::ranges::sort(order, [&](const auto& a, const auto& b) {
    return a.first != b.first ? a.first < b.first
                              : messages[a.second].name < messages[b.second].name;
  });
  return order;
}

}  // namespace

DenseStorage AppendLinks(std::span<const NamedMessage> links, Area& area) {
  if (links.empty()) return {};
  Heap heap;
  const std::vector<int64_t> offsets = ChooseBlocks(links, heap);
  const int64_t address = area.end();
  const int64_t first_block = address + kHeapHeaderBytes;
  heap.root = first_block + (heap.block_count > 1 ? heap.block_count * heap.block_bytes : 0);

  std::string& out = area.bytes;
  out += HeaderOf(heap);
  size_t next = 0;
  for (int64_t block = 0; block < heap.block_count; ++block) {
    const size_t begin = out.size();
    out += "FHDB";
    Put<1, 8, 4, 4>(out, 0, address, block * heap.block_bytes, 0);
    for (; next < links.size() && offsets[next] < (block + 1) * heap.block_bytes; ++next) {
      out += links[next].message;
    }
    out.resize(begin + heap.block_bytes);
    Patch(out, begin + kBlockHeaderBytes - 4, 4, Hash(std::string_view(out).substr(begin)));
  }
  if (heap.block_count > 1) {
    out += "FHIB";
    Put<1, 8, 4>(out, 0, address, 0);
    for (int64_t block = 0; block < heap.width(); ++block) {
      Put<8>(out, block < heap.block_count ? first_block + block * heap.block_bytes : kNoAddress);
    }
    Seal(out, heap.root - area.base);
  }

  constexpr int kManagedId = 0;
  std::string records;
  for (const auto& [hash, i] : OrderByHash(links)) {
    Put<4, 1, 4, 2>(records, hash, kManagedId, offsets[i], links[i].message.size());
  }
  return {address, AppendTree(TreeType::kLinkNames, records, records.size() / links.size(), area)};
}

DenseStorage AppendAttributes(std::span<const NamedMessage> attributes, Area& area) {
  if (attributes.empty()) return {};
  Heap heap{.offset_bits = 40};
  std::string places;
  for (const NamedMessage& attribute : attributes) {
    Put<8, 8, 8>(places, area.end(), attribute.message.size(), ++heap.huge_count);
    heap.huge_bytes += std::ssize(attribute.message);
    area.bytes += attribute.message;
  }
  const size_t count = attributes.size();
  heap.huge_tree = AppendTree(TreeType::kHugeObjects, places, places.size() / count, area);
  const int64_t address = area.end();
  area.bytes += HeaderOf(heap);

  constexpr int kHugeId = 0x10;
  std::string records;
  for (const auto& [hash, i] : OrderByHash(attributes)) {
    // The two zeros are the message's flags and its place in the order of creation.
    Put<1, 7, 1, 4, 4>(records, kHugeId, i + 1, 0, 0, hash);
  }
  return {address, AppendTree(TreeType::kAttributeNames, records, records.size() / count, area)};
}

}  // namespace shardkeep::hdf5
