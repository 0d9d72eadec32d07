#include "train/eval/inputs.h"

#include <algorithm>
#include <optional>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep::train {
namespace {

template <typename T>
std::vector<int64_t> ReadAs(const Source& file, size_t index) {
  const Dims& shape = file.tensors()[index].shape;
  std::vector<T> values(ElementCount(shape));
  const TensorRead read{index, DensePiece(WholeBox(shape), values.data())};
  file.Read({&read, 1});
  return {values.begin(), values.end()};
}

// Empty if the file has none of that name.
std::vector<int64_t> ReadIntegers(const Source& file, const std::string& name, const Dims& shape) {
  const std::optional<size_t> index = file.FindTensor(name);
  if (!index) return {};
  const TensorInfo& tensor = file.tensors()[*index];
  if (tensor.shape == shape) {
    if (tensor.dtype == DType::kI64) return ReadAs<int64_t>(file, *index);
    if (tensor.dtype == DType::kI32) return ReadAs<int32_t>(file, *index);
    if (tensor.dtype == DType::kU32) return ReadAs<uint32_t>(file, *index);
    if (tensor.dtype == DType::kI16) return ReadAs<int16_t>(file, *index);
    if (tensor.dtype == DType::kU16) return ReadAs<uint16_t>(file, *index);
    if (tensor.dtype == DType::kU8 || tensor.dtype == DType::kBool) {
      return ReadAs<uint8_t>(file, *index);
    }
  }
  Fail(ErrorKind::kInvalidArgument, "{}: {} is {}, but must be integers of shape {}.", file.path(),
       Quoted(name), FormatType(tensor), FormatShape(shape));
}

int32_t CheckedId(int64_t id, std::string_view what, const Architecture::Limits& limits,
                  const std::string& origin) {
  if (id >= 0 && id < limits.vocab_size) return static_cast<int32_t>(id);
  Fail(
      ErrorKind::kInvalidArgument,
      "{}: {} has the id {}, but the model's vocabulary is 0 to {}. Use the model's own tokenizer.",
      origin, what, id, limits.vocab_size - 1);
}

}  // namespace

std::vector<Sample> ReadBatch(const Source& file, const Architecture::Limits& limits) {
  const std::optional<size_t> index = file.FindTensor("input_ids");
  const Dims shape = index ? file.tensors()[*index].shape : Dims();
  if (shape.empty() || shape.size() > 2 || ElementCount(shape) == 0) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: a batch needs 'input_ids' of shape [samples, tokens], with at least one token.",
         file.path());
  }
  for (const char* name : {"position_ids", "token_type_ids", "inputs_embeds"}) {
    if (!file.FindTensor(name)) continue;
    Fail(ErrorKind::kUnsupported,
         "{}: eval cannot take {} into account. Save the batch without it.", file.path(),
         Quoted(name));
  }
  const int64_t length = shape.back();
  if (length > limits.max_length) {
    Fail(ErrorKind::kInvalidArgument, "{}: its samples have {}, but the model takes at most {}.",
         file.path(), Counted(length, "token"), limits.max_length);
  }
  const std::vector<int64_t> ids = ReadIntegers(file, "input_ids", shape);
  const std::vector<int64_t> labels = ReadIntegers(file, "labels", shape);
  const std::vector<int64_t> mask = ReadIntegers(file, "attention_mask", shape);
  file.FinishReads();

  const auto label_at = [&](size_t i) {
    if (!labels.empty()) return labels[i];
    return mask.empty() || (mask[i - 1] != 0 && mask[i] != 0) ? ids[i] : kNoLabel;
  };
  std::vector<Sample> samples(ids.size() / length);
  for (size_t i = 0; i < ids.size(); ++i) {
    Sample& sample = samples[i / length];
    sample.ids.push_back(CheckedId(ids[i], "'input_ids'", limits, file.path()));
    const int64_t label = (i + 1) % length == 0 ? kNoLabel : label_at(i + 1);
    sample.labels.push_back(label == kNoLabel ? kNoLabel
                                              : CheckedId(label, "'labels'", limits, file.path()));
    if (!mask.empty()) sample.mask.push_back(mask[i] != 0 ? 1 : 0);
  }
  return samples;
}

std::vector<Sample> CutIntoWindows(const std::vector<int32_t>& ids, int64_t seq_len,
                                   const Architecture::Limits& limits, const std::string& origin) {
  const int64_t count = std::ssize(ids);
  if (count < 2) {
    Fail(ErrorKind::kInvalidArgument, "{}: it has {}, and a loss needs two. Give a longer text.",
         origin, Counted(count, "token"));
  }
  const int64_t length = std::min(seq_len, count);
  std::vector<Sample> samples(CeilDiv(count, length));
  for (int64_t i = 0; i < length * std::ssize(samples); ++i) {
    Sample& sample = samples[i / length];
    sample.ids.push_back(i < count ? CheckedId(ids[i], "the text", limits, origin) : 0);
    sample.labels.push_back(i + 1 < count ? ids[i + 1] : kNoLabel);
    sample.mask.push_back(i < count ? 1 : 0);
  }
  return samples;
}

}  // namespace shardkeep::train
