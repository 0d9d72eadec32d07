#include "ckpt/native/format/hdf5_messages.h"

#include <algorithm>
#include <array>

namespace shardkeep::hdf5 {
namespace {

constexpr size_t kHeaderPrefixBytes = 10;

// The first byte of a datatype has its version in the upper half, and its class in the lower.
constexpr int kIntegerType = 0x10;
constexpr int kFloatType = 0x11;
constexpr int kStringType = 0x13;
constexpr int kReferenceType = 0x17;
constexpr int kCompoundType = 0x36;
constexpr int kEnumerationType = 0x38;

void PutTerminated(std::string& out, std::string_view text) { out.append(text).push_back('\0'); }

void PutInteger(std::string& out, int bits, bool is_signed) {
  Put<1, 3, 4, 2, 2>(out, kIntegerType, is_signed ? 0x08 : 0, bits / 8, 0, bits);
}

void PutFloat(std::string& out, int bits, int exponent_bits) {
  constexpr int kLeadingOneIsImplied = 0x20;
  const int sign_bit = bits - 1;
  const int mantissa_bits = sign_bit - exponent_bits;
  const int bias = (1 << (exponent_bits - 1)) - 1;
  Put<1, 1, 2, 4, 2, 2>(out, kFloatType, kLeadingOneIsImplied, sign_bit, bits / 8, 0, bits);
  Put<1, 1, 1, 1, 4>(out, mantissa_bits, exponent_bits, 0, mantissa_bits, bias);
}

// Appends all of an attribute but its value. `put_type` appends its datatype.
template <typename PutType>
void BeginAttribute(std::string& out, std::string_view name, std::span<const int64_t> shape,
                    PutType put_type) {
  const size_t begin = out.size();
  Put<1, 1, 2, 2, 2, 1>(out, 3, 0, name.size() + 1, 0, 0, 0);
  PutTerminated(out, name);
  const size_t type_begin = out.size();
  put_type();
  const size_t space_begin = out.size();
  PutDataspace(out, shape);
  Patch(out, begin + 4, 2, space_begin - type_begin);
  Patch(out, begin + 6, 2, out.size() - space_begin);
}

void PutNumbers(std::string& out, std::span<const int64_t> numbers) {
  for (const int64_t number : numbers) Put<8>(out, number);
}

}  // namespace

HeaderWriter::HeaderWriter(std::string& out) : out_(out), begin_(out.size()) {
  constexpr int kSizeHasFourBytes = 2;
  out_ += "OHDR";
  Put<1, 1, 4>(out_, 2, kSizeHasFourBytes, 0);
}

void HeaderWriter::Begin(Message type) {
  EndMessage();
  Put<1, 2, 1>(out_, type, 0, 0);
  data_begin_ = out_.size();
}

void HeaderWriter::EndMessage() {
  if (data_begin_ != 0) Patch(out_, data_begin_ - 3, 2, out_.size() - data_begin_);
}

void HeaderWriter::Finish() {
  EndMessage();
  Patch(out_, begin_ + kHeaderPrefixBytes - 4, 4, out_.size() - begin_ - kHeaderPrefixBytes);
  Seal(out_, begin_);
}

void PutDatatype(std::string& out, DType dtype) {
  switch (dtype) {
    case DType::kBool:
      Put<1, 3, 4>(out, kEnumerationType, 2, 1);
      PutInteger(out, 8, true);
      PutTerminated(out, "FALSE");
      PutTerminated(out, "TRUE");
      return Put<1, 1>(out, 0, 1);
    case DType::kI8:
    case DType::kI16:
    case DType::kI32:
    case DType::kI64:
      return PutInteger(out, BitsPerElement(dtype), true);
    case DType::kF16:
      return PutFloat(out, 16, 5);
    case DType::kBF16:
      return PutFloat(out, 16, 8);
    case DType::kF32:
      return PutFloat(out, 32, 8);
    case DType::kF64:
      return PutFloat(out, 64, 11);
    case DType::kC64:
      Put<1, 3, 4>(out, kCompoundType, 2, 8);
      for (const int offset : {0, 4}) {
        PutTerminated(out, offset == 0 ? "r" : "i");
        Put<1>(out, offset);
        PutFloat(out, 32, 8);
      }
      return;
    default:
      return PutInteger(out, std::max(8, BitsPerElement(dtype)), false);
  }
}

void PutDataspace(std::string& out, std::span<const int64_t> shape) {
  const bool is_array = !shape.empty();
  Put<1, 1, 1, 1>(out, 2, shape.size(), 0, is_array);
  PutNumbers(out, shape);
}

void PutLink(std::string& out, std::string_view name, int64_t address) {
  constexpr int kHasCharsetAndTwoBytesOfLength = 0x11;
  constexpr int kUtf8 = 1;
  Put<1, 1, 1, 2>(out, 1, kHasCharsetAndTwoBytesOfLength, kUtf8, name.size());
  out += name;
  Put<kLinkTailBytes>(out, address);
}

void PutTextAttribute(std::string& out, std::string_view name, std::string_view text) {
  constexpr int kUtf8PaddedWithZeros = 0x11;
  const size_t size = std::max<size_t>(text.size(), 1);  // No type may be empty.
  BeginAttribute(out, name, {},
                 [&] { Put<1, 3, 4>(out, kStringType, kUtf8PaddedWithZeros, size); });
  out += text;
  if (text.empty()) out += '\0';
}

void PutBytesAttribute(std::string& out, std::string_view name, std::string_view bytes) {
  BeginAttribute(out, name, std::array<int64_t, 1>{std::ssize(bytes)},
                 [&] { PutInteger(out, 8, false); });
  out += bytes;
}

void PutNumbersAttribute(std::string& out, std::string_view name,
                         std::span<const int64_t> numbers) {
  BeginAttribute(out, name, std::array<int64_t, 1>{std::ssize(numbers)},
                 [&] { PutInteger(out, 64, true); });
  PutNumbers(out, numbers);
}

void PutReferenceAttribute(std::string& out, std::string_view name, int64_t address) {
  BeginAttribute(out, name, {}, [&] { Put<1, 3, 4>(out, kReferenceType, 0, 8); });
  Put<8>(out, address);
}

}  // namespace shardkeep::hdf5
