// What an Assembly has gathered, and its Source goes on to share with its Integrity.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "convert/stored/assembly.h"

namespace shardkeep {

struct Assembly::Parts {
  // A chunk that is located on first use.
  class Piece {
   public:
    explicit Piece(Chunk chunk);
    explicit Piece(LazyChunk chunk);

    const Box& box() const { return box_; }
    size_t file() const { return file_; }
    bool is_lazy() const { return locate_ != nullptr; }
    const StoredArray& Locate(const TensorInfo& tensor) const;

   private:
    Box box_;
    size_t file_;
    std::function<StoredArray()> locate_;
    mutable StoredArray array_;
  };

  struct Tensor {
    TensorInfo info;  // With the stored dtype.
    DType shown_dtype = DType::kU8;
    std::vector<Piece> pieces;
  };

  struct Object {
    ObjectInfo info;
    std::string stored;
    std::shared_ptr<Record> record;  // If set, it holds the stored form instead.
  };

  struct Check {
    size_t file = 0;
    std::string name;
    std::function<void(const Source&)> run;
  };

  Parts(const Context& caller, Contents empty, std::string directory)
      : context(caller),
        contents(std::move(empty)),
        files(std::make_shared<FileSet>(caller.fs(), std::move(directory))) {}

  Context context;  // Of no use once it is finished.
  Contents contents;
  std::shared_ptr<FileSet> files;
  std::map<std::string, Tensor> tensors;
  std::map<std::string, Object> objects;
  std::map<StoredArray, std::string> whole_arrays;
  std::map<StoredArray, std::string> first_chunks;
  int64_t twin_groups = 0;
  std::vector<Check> checks;
  std::map<std::string, std::vector<std::string>> left_out;  // By reason.
};

// Tensors have their stored dtypes. `shown` is for the checks, and to be set to the final Source.
SourcePtr MakeAssembledSource(std::shared_ptr<const Assembly::Parts> parts,
                              std::shared_ptr<std::weak_ptr<const Source>> shown);

}  // namespace shardkeep
