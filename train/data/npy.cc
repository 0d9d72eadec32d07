#include "train/data/npy.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"

namespace shardkeep::train {
namespace {

// NumPy itself reads no header of more than 10,000 bytes.
constexpr int64_t kMaxHeaderBytes = 64 * kKiB;

[[noreturn]] void FailHeader(const std::string& path) {
  Fail(ErrorKind::kCorrupt,
       "{}: the .npy header is damaged. Copy the file again, or write it with numpy.save.", path);
}

// Returns the range of bytes that holds the text of the file's header.
Range FindHeader(const ReadableFile& file) {
  const std::string start = ReadRange(file, {0, 12});
  const int version = static_cast<uint8_t>(start[6]);
  if (version < 1 || version > 3) {
    Fail(ErrorKind::kUnsupported,
         "{}: this is version {} of the .npy format, and only 1 to 3 are known. Write it again "
         "with numpy.save.",
         file.path(), version);
  }
  const Range header = version == 1 ? Range{10, 10 + LoadScalar<uint16_t>(&start[8])}
                                    : Range{12, int64_t{12} + LoadScalar<uint32_t>(&start[8])};
  if (header.size() > kMaxHeaderBytes) {
    Fail(ErrorKind::kCorrupt,
         "{}: the .npy header has {} bytes, and the limit is {} KiB. Copy the file again.",
         file.path(), header.size(), kMaxHeaderBytes / kKiB);
  }
  return header;
}

// Returns the rest of `header`, a Python dictionary, from the value of `key` on. The result is
// empty if the key is not there.
std::string_view ValueOf(std::string_view header, std::string_view key) {
  for (const char quote : {'\'', '"'}) {
    const size_t at = header.find(fmt::format("{0}{1}{0}", quote, key));
    if (at == std::string_view::npos) continue;
    const std::string_view rest = Trimmed(header.substr(at + key.size() + 2));
    if (rest.starts_with(':')) return Trimmed(rest.substr(1));
  }
  return {};
}

IdType ParseType(std::string_view value, const std::string& path) {
  if (value.empty()) FailHeader(path);
  const std::string_view name = value.substr(1, value.find(value[0], 1) - 1);
  const auto is_one_of = [](char c, std::string_view set) { return set.find(c) != set.npos; };
  if (name.size() == 3 && is_one_of(name[0], "<>|=") && is_one_of(name[1], "iu") &&
      is_one_of(name[2], "1248")) {
    return {name[2] - '0', name[1] == 'i', name[0] == '>'};
  }
  if (name == "|O") {
    Fail(ErrorKind::kInvalidArgument,
         "{}: the array holds Python objects, as lists of unequal length become. Join the token "
         "ids with numpy.concatenate, and save them as integers.",
         path);
  }
  Fail(ErrorKind::kInvalidArgument,
       "{}: the array has {}, but token ids are integers. Save array.astype('int32').", path,
       value[0] == '[' ? "a structured dtype" : "the dtype " + Quoted(name.substr(0, 16)));
}

std::vector<int64_t> ParseShape(std::string_view value, const std::string& path) {
  const size_t close = value.find(')');
  if (!value.starts_with('(') || close == std::string_view::npos) FailHeader(path);
  std::vector<int64_t> shape;
  for (std::string_view rest = Trimmed(value.substr(1, close - 1)); !rest.empty();) {
    const size_t comma = rest.find(',');
    std::string_view number = Trimmed(rest.substr(0, comma));
    if (number.ends_with('L')) number.remove_suffix(1);  // Python 2's long integers end in L.
    const std::optional<int64_t> length = ParseDecimal(number);
    if (!length) FailHeader(path);
    shape.push_back(*length);
    rest = comma == std::string_view::npos ? "" : Trimmed(rest.substr(comma + 1));
  }
  return shape;
}

}  // namespace

TokenFile OpenNpy(std::unique_ptr<ReadableFile> file) {
  const std::string path = file->path();
  const Range place = FindHeader(*file);
  const std::string header = ReadRange(*file, place);
  const IdType type = ParseType(ValueOf(header, "descr"), path);
  const std::vector<int64_t> shape = ParseShape(ValueOf(header, "shape"), path);
  if (shape.empty() || shape.size() > 2) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: the array has {} dimensions. Reshape it to one for a stream of token ids, or to two "
         "for a sample in each row.",
         path, shape.size());
  }
  const std::string_view fortran = ValueOf(header, "fortran_order");
  if (!fortran.starts_with("True") && !fortran.starts_with("False")) FailHeader(path);
  if (fortran.starts_with("True") && shape.size() == 2 && shape[0] > 1 && shape[1] > 1) {
    Fail(ErrorKind::kUnsupported,
         "{}: the array is in Fortran order, which scatters each row over the file. Save "
         "numpy.ascontiguousarray(array).",
         path);
  }

  int64_t needed = type.size_bytes;
  for (const int64_t length : shape) {
    if (__builtin_mul_overflow(needed, length, &needed)) FailHeader(path);
  }
  const int64_t present = file->info().size_bytes - place.end;
  if (present != needed) {
    Fail(ErrorKind::kCorrupt, "{}: the header promises {} of token ids, but the file has {}. {}",
         path, Counted(needed, "byte"), Counted(present, "byte"),
         present < needed ? "It is cut off; copy it again."
                          : "If several arrays were saved into it, concatenate them.");
  }
  return {.file = std::move(file),
          .type = type,
          .offset_bytes = place.end,
          .count = needed / type.size_bytes,
          .row_length = shape.size() == 2 ? shape[1] : 0};
}

}  // namespace shardkeep::train
