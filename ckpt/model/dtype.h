// The element types of tensors, and their sizes.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace shardkeep {

// The element types of safetensors. The numbers are part of the file format.
enum class DType : uint8_t {
  kBool = 0,
  kU8 = 1,
  kI8 = 2,
  kU16 = 3,
  kI16 = 4,
  kU32 = 5,
  kI32 = 6,
  kU64 = 7,
  kI64 = 8,
  kF16 = 9,
  kBF16 = 10,
  kF32 = 11,
  kF64 = 12,
  kC64 = 13,
  kF8E4M3 = 14,
  kF8E5M2 = 15,
  kF8E4M3Fnuz = 16,
  kF8E5M2Fnuz = 17,
  kF8E8M0 = 18,
  kF6E2M3 = 19,
  kF6E3M2 = 20,
  kF4 = 21,
};

inline constexpr int kDTypeCount = 22;

// Returns the name of `dtype` as safetensors spells it, such as "BF16" or "F8_E4M3".
std::string_view DTypeName(DType dtype);

// Returns the dtype whose DTypeName is `name`, in any letter case, or nothing if there is none.
std::optional<DType> ParseDType(std::string_view name);

int BitsPerElement(DType dtype);

// Returns whether `dtype` is a real floating-point type, of any width.
bool IsFloat(DType dtype);

// Returns the fewest elements that fill whole bytes: 2 for F4, 4 for F6, otherwise 1.
int64_t ElementsPerPack(DType dtype);

// Returns the number of bytes in `elements` elements. That count may be negative, as a stride can.
// Throws Error (kInvalidArgument) if they do not fill whole bytes.
int64_t ByteCount(DType dtype, int64_t elements);

}  // namespace shardkeep
