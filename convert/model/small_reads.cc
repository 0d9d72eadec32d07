#include "convert/model/small_reads.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "ckpt/memory/numeric.h"
#include "ckpt/stream/stream.h"
#include "convert/containers/pickle/python.h"

namespace shardkeep {
namespace {

constexpr int64_t kStepElements = 1 << 18;

// Returns the row-major bytes of up to kStepElements elements of `tensor`, from element `begin` on.
std::string ReadStep(const Source& source, size_t tensor, int64_t begin) {
  const TensorInfo& info = source.tensors()[tensor];
  const Range range{begin, std::min(begin + kStepElements, ElementCount(info.shape))};
  return ReadFlat(source, tensor, WholeBox(info.shape), range);
}

}  // namespace

bool AreSameTensor(const Source& source, size_t a, size_t b) {
  const TensorInfo& x = source.tensors()[a];
  const TensorInfo& y = source.tensors()[b];
  if (x.alias_of.value_or(x.name) == y.alias_of.value_or(y.name)) return true;
  if (x.dtype != y.dtype || x.shape != y.shape) return false;
  if (x.digest && y.digest) return x.digest == y.digest;
  for (int64_t begin = 0; begin < ElementCount(x.shape); begin += kStepElements) {
    if (ReadStep(source, a, begin) != ReadStep(source, b, begin)) return false;
  }
  return true;
}

bool IsAllZero(const Source& source, size_t tensor) {
  for (int64_t begin = 0; begin < ElementCount(source.tensors()[tensor].shape);
       begin += kStepElements) {
    if (ReadStep(source, tensor, begin).find_first_not_of('\0') != std::string::npos) return false;
  }
  return true;
}

std::optional<int64_t> CountIn(const Source& source, size_t tensor) {
  const TensorInfo& info = source.tensors()[tensor];
  if (ElementCount(info.shape) != 1 || info.dtype == DType::kC64) return std::nullopt;
  const std::string bytes = ReadStep(source, tensor, 0);
  return CountIn(static_cast<double>(
      ValueOfBits(info.dtype, ElementBits(info.dtype, AsBytes(bytes).data(), 0))));
}

std::optional<int64_t> CountIn(const Value& value) {
  const double number = FloatOf(&value).value_or(-1);
  if (number >= 0 && number < 0x1p53 && number == std::floor(number))
    return static_cast<int64_t>(number);
  return std::nullopt;
}

}  // namespace shardkeep
