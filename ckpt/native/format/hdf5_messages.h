// Writes HDF5's object headers, and the messages in them that describe types, shapes and
// attributes. Each function appends to `out`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "ckpt/model/dtype.h"
#include "ckpt/native/format/hdf5_encoding.h"

namespace shardkeep::hdf5 {

// The numbers are those of the file format.
enum class Message : uint8_t {
  kDataspace = 0x01,
  kLinkInfo = 0x02,
  kDatatype = 0x03,
  kFillValue = 0x05,
  kLayout = 0x08,
  kGroupInfo = 0x0A,
  kAttribute = 0x0C,
  kAttributeInfo = 0x15,
  kReferenceCount = 0x16,
};

inline constexpr size_t kLongestMessageBytes = 0xFFFF;

// Appends an object header. Call Begin before appending each message's data to `out`, and Finish
// after the last.
class HeaderWriter {
 public:
  explicit HeaderWriter(std::string& out);

  void Begin(Message type);
  void Finish();

 private:
  void EndMessage();

  std::string& out_;
  size_t begin_;
  size_t data_begin_ = 0;  // The start of the current message's data, or 0 before the first.
};

// Appends the type that docs/format.md gives for `dtype`.
void PutDatatype(std::string& out, DType dtype);

void PutDataspace(std::string& out, std::span<const int64_t> shape);

// Appends a hard link to the header at `address`. `name` lies kLinkTailBytes before its end.
void PutLink(std::string& out, std::string_view name, int64_t address);
inline constexpr size_t kLinkTailBytes = 8;

void PutTextAttribute(std::string& out, std::string_view name, std::string_view text);
void PutBytesAttribute(std::string& out, std::string_view name, std::string_view bytes);
void PutNumbersAttribute(std::string& out, std::string_view name, std::span<const int64_t> numbers);
void PutReferenceAttribute(std::string& out, std::string_view name, int64_t address);

}  // namespace shardkeep::hdf5
