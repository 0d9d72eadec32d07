#include "convert/containers/safetensors/header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/model/limits.h"
#include "convert/containers/json_file.h"
#include "convert/containers/signatures.h"

namespace shardkeep {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kMaxHeaderBytes = 100'000'000;  // The safetensors library has this limit.
constexpr std::string_view kMetadataKey = "__metadata__";

// Returns true for a name that a later version of the format may have added, such as "I4" or
// "F8_E3M4", and false for what a damaged byte makes of a known one, such as "F33".
bool IsSpelledLikeDType(std::string_view text) {
  const std::string_view head = text.substr(0, text.find('_'));
  const size_t digits = std::min(head.find_first_of("0123456789"), head.size());
  const std::optional<int64_t> bits = ParseDecimal(head.substr(digits));
  constexpr std::array<std::string_view, 5> kKinds = {"U", "I", "F", "BF", "C"};
  return std::ranges::count(kKinds, head.substr(0, digits)) > 0 && bits &&
         (*bits <= 8 || std::has_single_bit(static_cast<uint64_t>(*bits)));
}

// Parses the header from JSON events, because a tree would hide duplicate keys and need ten times
// the memory.
class HeaderParser final : public Json::json_sax_t {
 public:
  SafetensorsHeader header;

  bool null() override { return (depth_ == 1 && InMetadata()) || Unexpected(); }
  bool boolean(bool) override { return Unexpected(); }
  bool number_integer(int64_t) override { return Unexpected(); }
  bool number_float(double, const std::string&) override { return Unexpected(); }
  bool binary(Json::binary_t&) override { return Unexpected(); }

  bool number_unsigned(uint64_t value) override {
    Dims* list = depth_ == 3 ? ListOfField() : nullptr;
    if (list == nullptr || value > uint64_t{1} << 62) return Unexpected();
    if (list->size() == kMaxDimensions) {
      if (list == &offsets_) return Unexpected();
      Fail(ErrorKind::kUnsupported, "tensor {} has more than {} dimensions, which is the limit",
           Quoted(tensor_.name), kMaxDimensions);
    }
    list->push_back(static_cast<int64_t>(value));
    return true;
  }

  bool string(std::string& text) override {
    if (depth_ != 2) return Unexpected();
    if (InMetadata()) {
      header.metadata[field_] = text;
      return true;
    }
    if (field_ != "dtype") return Unexpected();
    const std::optional<DType> dtype = ParseDType(text);
    if (!dtype || DTypeName(*dtype) != text) {
      Fail(IsSpelledLikeDType(text) ? ErrorKind::kUnsupported : ErrorKind::kCorrupt,
           "tensor {} has the unknown dtype {}", Quoted(tensor_.name), Quoted(text.substr(0, 40)));
    }
    tensor_.dtype = *dtype;
    return true;
  }

  bool start_object(size_t) override {
    if (depth_ >= 2) Unexpected();
    ++depth_;
    return true;
  }

  bool start_array(size_t) override {
    if (depth_ != 2 || ListOfField() == nullptr) Unexpected();
    ++depth_;
    return true;
  }

  bool end_array() override { return --depth_ > 0; }

  bool end_object() override {
    if (--depth_ == 1 && !InMetadata()) FinishTensor();
    return true;
  }

  bool key(std::string& text) override {
    if (depth_ == 1) {
      if (!names_.insert(text).second) Fail(ErrorKind::kCorrupt, "{} stands twice", Quoted(text));
      tensor_ = {.name = text};
      offsets_.clear();
      fields_.clear();
    } else if (depth_ == 2) {
      if (!fields_.insert(text).second) Fail(ErrorKind::kCorrupt, "{} stands twice", Quoted(text));
      field_ = text;
    }
    return true;
  }

  bool parse_error(size_t position, const std::string&, const Json::exception&) override {
    Fail(ErrorKind::kCorrupt, "the header is not valid JSON at byte {}",
         kLengthBytes + position - 1);
  }

 private:
  bool InMetadata() const { return tensor_.name == kMetadataKey; }

  Dims* ListOfField() {
    if (InMetadata()) return nullptr;
    if (field_ == "shape") return &tensor_.shape;
    return field_ == "data_offsets" ? &offsets_ : nullptr;
  }

  // Handles a value that has no place in a header. It is skipped in an unknown field of a tensor,
  // as the safetensors library does, and anywhere else this throws Error (kCorrupt).
  bool Unexpected() {
    if (depth_ >= 2 && !InMetadata() && field_ != "dtype" && ListOfField() == nullptr) return true;
    Fail(ErrorKind::kCorrupt, "the header has a malformed entry for {}", Quoted(tensor_.name));
  }

  void FinishTensor() {
    if (!fields_.contains("dtype") || !fields_.contains("shape") || offsets_.size() != 2) {
      Fail(ErrorKind::kCorrupt, "tensor {} lacks its dtype, shape or offsets",
           Quoted(tensor_.name));
    }
    CheckTensor(tensor_);
    const Range bytes{offsets_[0], offsets_[1]};
    if (bytes.size() != tensor_.size_bytes()) {
      Fail(ErrorKind::kCorrupt, "tensor {} is {}, which takes {} bytes, but it is given {}",
           Quoted(tensor_.name), FormatType(tensor_), tensor_.size_bytes(), bytes.size());
    }
    header.entries.push_back({tensor_, bytes});
  }

  int64_t depth_ = 0;
  std::set<std::string> names_;
  TensorInfo tensor_;
  Dims offsets_;
  std::set<std::string> fields_;
  std::string field_;
};

SafetensorsHeader ParseFile(const ReadableFile& file) {
  const int64_t size = file.info().size_bytes;
  if (size < kLengthBytes)
    Fail(ErrorKind::kCorrupt, "it is cut off after {}", Counted(size, "byte"));
  const auto length = LoadScalar<uint64_t>(ReadRange(file, {0, kLengthBytes}).data());
  if (length > kMaxHeaderBytes) {
    Fail(ErrorKind::kCorrupt, "it announces a header of {} bytes, and the limit is {}", length,
         kMaxHeaderBytes);
  }
  const int64_t data_begin = kLengthBytes + static_cast<int64_t>(length);
  if (data_begin > size) {
    Fail(ErrorKind::kCorrupt, "it is cut off after {} bytes, inside its header of {}", size,
         length);
  }
  const std::string text = ReadRange(file, {kLengthBytes, data_begin});
  // The parser would take a zero byte for the end of the text.
  if (!Trimmed(text).starts_with('{') || text.find('\0') != std::string::npos) {
    Fail(ErrorKind::kCorrupt, "the header is not a JSON object");
  }
  HeaderParser parser;
  Json::sax_parse(text, &parser);

  std::vector<SafetensorsHeader::Entry>& entries = parser.header.entries;
  std::ranges::sort(entries, {}, &SafetensorsHeader::Entry::bytes);
  int64_t reached = 0;
  for (auto& [tensor, bytes] : entries) {
    if (bytes.begin != reached) {
      Fail(ErrorKind::kCorrupt, "tensor {} starts at offset {}, but the data before it ends at {}",
           Quoted(tensor.name), bytes.begin, reached);
    }
    reached = bytes.end;
    bytes = {data_begin + bytes.begin, data_begin + bytes.end};
  }
  if (data_begin + reached != size) {
    Fail(ErrorKind::kCorrupt, "it has {} bytes but its header describes {}, so it is {}", size,
         data_begin + reached, data_begin + reached > size ? "cut off" : "too long");
  }
  return std::move(parser.header);
}

}  // namespace

SafetensorsHeader ReadSafetensorsHeader(const ReadableFile& file) {
  const std::string start = ReadStart(file);
  if (const auto failed_download =
          LooksLikeSafetensors(start) ? std::nullopt : DescribeFailedDownload(start)) {
    Fail(ErrorKind::kCorrupt, "{}: {}", Printable(file.path()), *failed_download);
  }
  try {
    return ParseFile(file);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kUnsupported) {
      FailBecause(error, "{}: {}. This version of Shardkeep cannot read the file.",
                  Printable(file.path()), AsClause(error.message()));
    }
    if (error.kind() != ErrorKind::kCorrupt && error.kind() != ErrorKind::kInvalidArgument) throw;
    Fail(ErrorKind::kCorrupt, error.remedies(),
         "{}: not a valid safetensors file: {}. Download or copy it again.", Printable(file.path()),
         AsClause(error.message()));
  }
}

std::string EncodeSafetensorsHeader(std::span<const TensorInfo* const> tensors,
                                    const Attributes& metadata) {
  std::string notes;
  for (const auto& [key, value] : metadata) {
    notes += fmt::format("{}{}:{}", notes.empty() ? "" : ",", JsonString(key), JsonString(value));
  }
  std::string text = fmt::format(R"({{"{}":{{{}}})", kMetadataKey, notes);
  int64_t offset = 0;
  for (const TensorInfo* tensor : tensors) {
    if (tensor->name == kMetadataKey) {
      Fail(ErrorKind::kUnsupported, {{"To give it another name", {Set(Option::kRename)}}},
           "safetensors reserves the name {}, so no tensor can have it.", Quoted(kMetadataKey));
    }
    text += fmt::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                        JsonString(tensor->name), DTypeName(tensor->dtype),
                        Json(tensor->shape).dump(), offset, offset + tensor->size_bytes());
    offset += tensor->size_bytes();
  }
  text += '}';
  text.resize(RoundUp(std::ssize(text), 8), ' ');
  if (std::ssize(text) > kMaxHeaderBytes) {
    Fail(ErrorKind::kUnsupported,
         "the safetensors header would have {}, and readers refuse more than 100 MB. Export fewer "
         "tensors to each file.",
         FormatBytes(std::ssize(text)));
  }
  std::string bytes;
  AppendScalar(bytes, uint64_t{text.size()});
  return bytes + text;
}

}  // namespace shardkeep
