#include "convert/formats/hdf5/filters.h"

#include <zlib.h>

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

constexpr int32_t kDeflate = 1;
constexpr int32_t kShuffle = 2;
constexpr int32_t kFletcher32 = 3;
constexpr int32_t kLzf = 32000;

// The most bytes that each compression can make of one byte. This bounds the memory that a damaged
// size can cause to be allocated.
constexpr size_t kDeflateRatio = 1032;
constexpr size_t kLzfRatio = 88;

bool IsApplied(const Hdf5Chunk& chunk, size_t filter) {
  return (chunk.skipped_filters >> filter & 1U) == 0;
}

std::string Inflate(std::string_view in, size_t max_bytes) {
  std::string out(std::min(max_bytes, in.size() * kDeflateRatio), '\0');
  uLongf size = out.size();
  const int status = uncompress(reinterpret_cast<Bytef*>(out.data()), &size,
                                reinterpret_cast<const Bytef*>(in.data()), in.size());
  if (status == Z_MEM_ERROR) throw std::bad_alloc();
  if (status != Z_OK) Fail(ErrorKind::kCorrupt, "gzip cannot decompress it");
  out.resize(size);
  return out;
}

// Decompresses LZF, which is a series of literal runs and of references to earlier output.
std::string ExpandLzf(std::string_view in, size_t max_bytes) {
  const auto require = [](bool condition) {
    if (!condition) Fail(ErrorKind::kCorrupt, "LZF cannot decompress it");
  };
  const auto next = [&]() -> size_t {
    require(!in.empty());
    const auto byte = static_cast<uint8_t>(in.front());
    in.remove_prefix(1);
    return byte;
  };
  std::string out(std::min(max_bytes, in.size() * kLzfRatio), '\0');
  size_t size = 0;
  while (!in.empty()) {
    const size_t control = next();
    if (control < 32) {
      require(control < in.size() && control < out.size() - size);
      size += in.copy(&out[size], control + 1);
      in.remove_prefix(control + 1);
      continue;
    }
    size_t length = (control >> 5) + 2;
    if (length == 9) length += next();
    const size_t distance = ((control & 31) << 8) + next() + 1;
    require(distance <= size && length <= out.size() - size);
    for (; length > 0; --length, ++size) out[size] = out[size - distance];
  }
  out.resize(size);
  return out;
}

// Undoes the shuffle filter, which stores the first bytes of all elements, then the second bytes,
// and so on. Bytes beyond the last whole element stay in place.
std::string Unshuffle(const std::string& in, size_t element_bytes) {
  if (element_bytes == 0) Fail(ErrorKind::kCorrupt, "it is shuffled in elements of no size");
  std::string out = in;
  const size_t count = in.size() / element_bytes;
  for (size_t plane = 0; plane < element_bytes && count > 0; ++plane) {
    const char* from = in.data() + plane * count;
    char* to = out.data() + plane;
    for (size_t i = 0; i < count; ++i) to[i * element_bytes] = from[i];
  }
  return out;
}

// Returns HDF5's Fletcher-32 checksum. It sums big-endian words in ones' complement, so only a sum
// of zeros is zero.
uint32_t Fletcher32(std::string_view data) {
  constexpr size_t kBytesPerFold = size_t{1} << 20;  // The sums stay far below 2^64.
  const auto fold = [](uint64_t sum) { return sum == 0 ? 0 : (sum - 1) % 65535 + 1; };
  const auto byte = [&](size_t i) { return i < data.size() ? static_cast<uint8_t>(data[i]) : 0U; };
  uint64_t low = 0;
  uint64_t high = 0;
  for (size_t begin = 0; begin < data.size(); begin += kBytesPerFold) {
    const size_t end = std::min(data.size(), begin + kBytesPerFold);
    for (size_t i = begin; i < end; i += 2) {
      low += byte(i) << 8 | byte(i + 1);
      high += low;
    }
    low = fold(low);
    high = fold(high);
  }
  return static_cast<uint32_t>(high << 16 | low);
}

void RemoveChecksum(std::string& data) {
  const size_t size = data.size() - sizeof(uint32_t);
  if (data.size() < sizeof(uint32_t) ||
      Fletcher32({data.data(), size}) != LoadScalar<uint32_t>(&data[size])) {
    Fail(ErrorKind::kCorrupt, "its Fletcher-32 checksum does not match");
  }
  data.resize(size);
}

}  // namespace

std::string DescribeFilter(const Hdf5Filter& filter) {
  if (filter.name.empty()) return fmt::format("filter {}", filter.id);
  return fmt::format("filter {} ({})", Quoted(filter.name), filter.id);
}

const Hdf5Filter* FindUnknownFilter(const Hdf5Array& array) {
  for (size_t i = 0; i < array.filters.size(); ++i) {
    const int32_t id = array.filters[i].id;
    if (id == kDeflate || id == kShuffle || id == kFletcher32 || id == kLzf) continue;
    const auto has_it = [i](const Hdf5Chunk& chunk) { return IsApplied(chunk, i); };
    if (std::ranges::any_of(array.chunks, has_it)) return &array.filters[i];
  }
  return nullptr;
}

bool HasChecksum(const Hdf5Array& array, const Hdf5Chunk& chunk) {
  for (size_t i = 0; i < array.filters.size(); ++i) {
    const int32_t id = array.filters[i].id;
    if ((id == kDeflate || id == kFletcher32) && IsApplied(chunk, i)) return true;
  }
  return false;
}

std::string UndoFilters(const Hdf5Array& array, const Hdf5Chunk& chunk, std::string stored) {
  const auto size = static_cast<size_t>(array.ChunkBytes());
  // An earlier filter may have added a checksum, or compressed to a little more than it got.
  const size_t max_bytes = size + size / 512 + 256;
  for (size_t i = array.filters.size(); i-- > 0;) {
    if (!IsApplied(chunk, i)) continue;
    const Hdf5Filter& filter = array.filters[i];
    if (filter.id == kDeflate) stored = Inflate(stored, max_bytes);
    if (filter.id == kLzf) stored = ExpandLzf(stored, max_bytes);
    if (filter.id == kShuffle) stored = Unshuffle(stored, filter.parameter);
    if (filter.id == kFletcher32) RemoveChecksum(stored);
  }
  if (stored.size() != size)
    Fail(ErrorKind::kCorrupt, "it holds {} bytes instead of {}", stored.size(), size);
  return stored;
}

}  // namespace shardkeep
