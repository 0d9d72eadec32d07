#include "convert/containers/torch/scalars.h"

#include <algorithm>
#include <cmath>

#include "ckpt/memory/numeric.h"
#include "convert/containers/pickle/python.h"

namespace shardkeep {

double ElementsIn(const Value& value, const TorchFile& file) {
  if (const std::optional<size_t> tensor = ReferenceOf(&value)) {
    double count = 1;
    for (const int64_t extent : file.tensors.at(*tensor).array.shape) count *= extent;
    return std::max(count, 1.0);
  }
  if (value.kind() == Value::Kind::kTagged) return ElementsIn(value.content(), file);
  double count = 0;
  for (const Value& item : ItemsOf(&value)) count += ElementsIn(item, file);
  for (const auto& [key, item] : EntriesOf(&value))
    count += ElementsIn(key, file) + ElementsIn(item, file);
  return count;
}

Value ScalarFromBytes(DType dtype, const std::string& bytes) {
  if (dtype == DType::kC64) return {};
  const auto number =
      static_cast<double>(ValueOfBits(dtype, ElementBits(dtype, AsBytes(bytes).data(), 0)));
  if (std::abs(number) < 0x1p53 && number == std::floor(number))
    return static_cast<int64_t>(number);
  return number;
}

std::optional<Value> ScalarOf(const std::string& key, const Value& value, const TorchFile& file,
                              const FileSet& files) {
  const StoredArray* array = file.ArrayOf(&value);
  if (array == nullptr) return ElementsIn(value, file) == 0 ? std::optional(value) : std::nullopt;
  if (!array->shape.empty() && (key != "step" || array->shape != Dims{1})) return std::nullopt;
  return ScalarFromBytes(array->dtype, files.ReadBytes(*array));
}

}  // namespace shardkeep
