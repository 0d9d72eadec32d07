// The calls by which PyTorch's pickles rebuild tensors from storages.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "convert/containers/pickle/pickle.h"
#include "convert/containers/torch/torch_file.h"

namespace shardkeep {

// What the persistent id of a storage says.
struct StorageId {
  std::string key;
  std::string type;
  int64_t element_bytes = 0;  // 0 if the type is unknown.
  int64_t count = 0;          // Of elements.
};

// A tensor whose array does not have its record yet.
struct RebuiltTensor {
  TorchFile::Tensor tensor;
  std::optional<StorageId> storage;
};

// Empty unless `node` is a tensor or a storage. Throws Error (kCorrupt) if it is malformed.
std::optional<RebuiltTensor> ParseTensor(PyNode node, const std::string& path);

// Empty unless `node` is a persistent id that names a storage.
std::optional<StorageId> ParseStorageId(PyNode node, const std::string& path);

// Gives the tensor its storage's bytes. Throws Error (kCorrupt) unless it lies inside them.
void AttachStorage(RebuiltTensor& rebuilt, std::shared_ptr<Record> record, bool big_endian);

// The reverse: the call that makes a row-major tensor from all of the storage `key`. Throws Error
// (kUnsupported), naming the tensor, if PyTorch has no such dtype.
Value RebuildCall(const TensorInfo& tensor, const std::string& key);

// The shape as PyTorch counts it, whose F4 has two values in an element.
Dims TorchDims(DType dtype, Dims dims);
Dims FromTorchDims(DType dtype, Dims dims);

}  // namespace shardkeep
