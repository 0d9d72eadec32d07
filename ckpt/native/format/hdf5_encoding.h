// What all of HDF5's structures are made of: numbers, addresses and checksums. Addresses and
// lengths have 8 bytes in our files.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace shardkeep::hdf5 {

inline constexpr int64_t kNoAddress = -1;

// Appends `values` to `out`, little-endian, each with the number of bytes that `kWidths` gives it.
template <size_t... kWidths, typename... Values>
void Put(std::string& out, Values... values) {
  std::array<char, (kWidths + ...)> bytes;
  char* at = bytes.data();
  const auto put = [&](uint64_t value, size_t width) {
    std::memcpy(at, &value, width);
    at += width;
  };
  (put(static_cast<uint64_t>(values), kWidths), ...);
  out.append(bytes.data(), bytes.size());
}

// Overwrites the `width` bytes of `out` at `position` with `value`.
inline void Patch(std::string& out, size_t position, size_t width, uint64_t value) {
  std::memcpy(&out[position], &value, width);
}

// Returns Bob Jenkins's lookup3 hash of `bytes`, with which HDF5 checksums structures and indexes
// names.
uint32_t Hash(std::string_view bytes);

// Ends the structure that starts at `begin` in `out` with its checksum.
inline void Seal(std::string& out, size_t begin) {
  Put<4>(out, Hash(std::string_view(out).substr(begin)));
}

// Structures that follow each other in a file, from the address `base` on.
struct Area {
  int64_t base = 0;
  std::string bytes;

  // Returns the address of the next byte to be appended.
  int64_t end() const { return base + std::ssize(bytes); }
};

}  // namespace shardkeep::hdf5
