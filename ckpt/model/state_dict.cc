#include "ckpt/model/state_dict.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

Piece PieceOf(const Sharding::Part& part, const Dims& local_strides, DType dtype, void* data) {
  const int64_t start = Distance(Dims(part.origin.size(), 0), part.origin, local_strides);
  Piece piece{part.box, nullptr, part.steps};
  if (data != nullptr) piece.data = static_cast<std::byte*>(data) + ByteCount(dtype, start);
  for (size_t d = 0; d < part.axes.size(); ++d) piece.strides[d] *= local_strides[part.axes[d]];
  return piece;
}

}  // namespace

const std::map<std::string, StateDict::Tensor>& StateDict::tensors() const {
  // This is never destroyed, since a save may still run while the process exits.
  static const auto* const kNone = new std::map<std::string, Tensor>();
  return tensors_ ? *tensors_ : *kNone;
}

std::map<std::string, StateDict::Tensor>& StateDict::OwnTensors() {
  if (tensors_.use_count() == 1) {
    // Unlike reading the count, releasing a reference synchronizes with the threads that have
    // released theirs, which may have read the tensors until then.
    shared_tensors().reset();
  } else {
    tensors_ = std::make_shared<std::map<std::string, Tensor>>(tensors());
  }
  return *tensors_;
}

void StateDict::Add(const Sharding& sharding, DType dtype, void* data,
                    const TensorOptions& options) {
  const Dims strides =
      options.strides.empty() ? RowMajorStrides(sharding.local_shape) : options.strides;
  for (const Sharding::Tensor& tensor : sharding.tensors) {
    if (strides.size() != sharding.local_shape.size()) {
      Fail(ErrorKind::kInvalidArgument, "tensor {}: the strides {} do not fit the local shape {}.",
           Quoted(tensor.name), FormatShape(strides), FormatShape(sharding.local_shape));
    }
    std::vector<Piece> pieces;
    for (const Sharding::Part& part : tensor.parts) {
      CheckBox({.name = tensor.name, .dtype = dtype, .shape = tensor.shape}, part.box);
      pieces.push_back(PieceOf(part, strides, dtype, data));
    }
    AddPieces(tensor.name, dtype, tensor.shape, std::move(pieces), options);
  }
}

void StateDict::Add(const Sharding& sharding, DType dtype, const void* data,
                    const TensorOptions& options) {
  Add(sharding, dtype, const_cast<void*>(data), options);
  for (const Sharding::Tensor& tensor : sharding.tensors) {
    if (!tensor.parts.empty()) OwnTensors().at(tensor.name).read_only = true;
  }
}

void StateDict::AddPieces(const std::string& name, DType dtype, const Dims& shape,
                          std::vector<Piece> pieces, const TensorOptions& options) {
  TensorInfo info{name, dtype, shape, options.attributes};
  CheckTensor(info);
  for (const Piece& piece : pieces) CheckPiece(info, piece);
  if (aliases_.contains(name)) {
    Fail(ErrorKind::kInvalidArgument, "{} is already an alias, and cannot be a tensor too.",
         Quoted(name));
  }
  const auto [entry, is_new] = OwnTensors().try_emplace(name);
  Tensor& tensor = entry->second;
  if (is_new) {
    tensor = {std::move(info), {}, options.replicas, options.per_rank};
  } else if (tensor.info.dtype != dtype || tensor.info.shape != shape) {
    Fail(ErrorKind::kInvalidArgument, "tensor {} was added as {} and now as {}.", Quoted(name),
         FormatType(tensor.info), FormatType(info));
  }
  if (tensor.info.attributes != options.attributes || tensor.replicas != options.replicas ||
      tensor.per_rank != options.per_rank) {
    Fail(ErrorKind::kInvalidArgument, "tensor {} was added before with other options.",
         Quoted(name));
  }
  if (!pieces.empty()) {
    if (options.device && device_ && device_ != options.device) {
      Fail(
          ErrorKind::kInvalidArgument,
          "tensor {}: a state may use one device. Open the device once, and give it for each part.",
          Quoted(name));
    }
    if (options.device) device_ = options.device;
    tensor.is_snapshot = options.is_snapshot && (tensor.is_snapshot || tensor.pieces.empty());
  }
  std::erase_if(pieces, [](const Piece& piece) { return ElementCount(piece.box.shape) == 0; });
  if (tensor.pieces.empty()) {
    tensor.pieces = std::move(pieces);
  } else {
    std::ranges::move(pieces, std::back_inserter(tensor.pieces));
  }
  tensor.is_on_device.resize(tensor.pieces.size(), options.device != nullptr);
}

void StateDict::AddAlias(const std::string& name, const std::string& target) {
  CheckName(name);
  if (name == target || tensors().contains(name) ||
      aliases_.try_emplace(name, target).first->second != target) {
    Fail(ErrorKind::kInvalidArgument, "{} cannot be an alias of {}: the name is taken.",
         Quoted(name), Quoted(target));
  }
}

void StateDict::SetObject(const std::string& name, Value value, Replicas replicas) {
  CheckName(name);
  objects_[name] = {std::move(value), false, replicas};
}

void StateDict::SetPerRankObject(const std::string& name, Value value) {
  CheckName(name);
  objects_[name] = {std::move(value), true};
}

const Value& StateDict::object(const std::string& name) const {
  const auto found = objects_.find(name);
  if (found == objects_.end()) {
    Fail(ErrorKind::kNotFound, "the state has no object {}. Ask for it with SetObject before Load.",
         Quoted(name));
  }
  return found->second.value;
}

std::string PerRankName(std::string_view name, int rank, int rank_count) {
  return fmt::format("{}@rank{}of{}", name, rank, rank_count);
}

std::optional<int64_t> PerRankCount(std::string_view stored, std::string_view name) {
  constexpr std::string_view kMark = "@rank";
  if (!stored.starts_with(name) || !stored.substr(name.size()).starts_with(kMark)) {
    return std::nullopt;
  }
  stored.remove_prefix(name.size() + kMark.size());
  const size_t of = stored.find("of");
  if (of == std::string_view::npos || !ParseDecimal(stored.substr(0, of))) return std::nullopt;
  return ParseDecimal(stored.substr(of + 2));
}

}  // namespace shardkeep
