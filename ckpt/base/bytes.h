// Spans of bytes, units of size, integer rounding and ranges.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace shardkeep {

static_assert(std::endian::native == std::endian::little,
              "Tensors are stored as they lie in memory, and the format is little-endian.");

using ByteSpan = std::span<const std::byte>;
using MutableByteSpan = std::span<std::byte>;

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;
inline constexpr int64_t kGiB = 1024 * kMiB;

inline ByteSpan AsBytes(std::string_view text) { return std::as_bytes(std::span(text)); }
inline MutableByteSpan AsMutableBytes(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}

template <typename T>
T LoadScalar(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
void AppendScalar(std::string& to, T value) {
  to.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// CeilDiv, RoundUp and RoundDown require `value` >= 0 and `unit` > 0.
constexpr int64_t CeilDiv(int64_t value, int64_t unit) {
  return value / unit + (value % unit != 0 ? 1 : 0);
}
constexpr int64_t RoundUp(int64_t value, int64_t unit) { return CeilDiv(value, unit) * unit; }
constexpr int64_t RoundDown(int64_t value, int64_t unit) { return value / unit * unit; }

// Returns the largest power of two that is at most `value`, or 0 if there is none.
constexpr int64_t FloorPowerOfTwo(int64_t value) {
  return value <= 0 ? 0 : static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(value)));
}

// The integers [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  friend auto operator<=>(const Range&, const Range&) = default;
};

constexpr Range Intersect(Range a, Range b) {
  return {a.begin > b.begin ? a.begin : b.begin, a.end < b.end ? a.end : b.end};
}

// Receives the number of this process's bytes that are done. Worker threads call it, one at a time.
// If it throws, the operation stops as it would for any failure.
using ProgressCallback = std::function<void(int64_t done_bytes, int64_t total_bytes)>;

}  // namespace shardkeep
