// Parses and builds the calls by which PyTorch's pickles rebuild tensors from their storages.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "convert/containers/pickle/pickle.h"
#include "convert/containers/torch/torch_file.h"

namespace shardkeep {

// A storage, as its persistent id in a pickle describes it.
struct StorageId {
  std::string key;
  std::string type;
  int64_t element_bytes = 0;  // The size of one element, or 0 if the type is unknown.
  int64_t count = 0;          // The number of elements in the storage.
};

// A tensor whose array does not have its record yet.
struct RebuiltTensor {
  TorchFile::Tensor tensor;
  std::optional<StorageId> storage;
};

// Returns the tensor that `node` rebuilds, or nothing unless it is a tensor or a storage. Throws
// Error (kCorrupt), naming `path`, if it is malformed.
std::optional<RebuiltTensor> ParseTensor(PyNode node, const std::string& path);

// Returns the storage that `node` names, or nothing unless it is the persistent id of one. Throws
// Error (kCorrupt), naming `path`, if it is malformed.
std::optional<StorageId> ParseStorageId(PyNode node, const std::string& path);

// Makes `record` the storage of `rebuilt`. Throws Error (kCorrupt) unless the tensor lies inside
// it.
void AttachStorage(RebuiltTensor& rebuilt, std::shared_ptr<Record> record, bool big_endian);

// Returns the call that rebuilds `tensor`, row-major, from all of the storage `key`. Throws Error
// (kUnsupported), naming the tensor, if PyTorch cannot hold its dtype and shape.
Value RebuildCall(const TensorInfo& tensor, const std::string& key);

// Returns `dims` as PyTorch counts them. They differ only for 4-bit floats, of which PyTorch packs
// two into one element. FromTorchDims converts the other way.
Dims TorchDims(DType dtype, Dims dims);
Dims FromTorchDims(DType dtype, Dims dims);

}  // namespace shardkeep
